from npu_kit.views.plots import plot_result, plot_results

__all__ = ["plot_result", "plot_results"]
