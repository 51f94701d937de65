import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def _render_and_close_figures():
    yield
    plt.gcf().canvas.draw()
    plt.close("all")
