"""Plots of a model as plotly figures, and an HTML report that combines them.

Every function takes a fitted `AutoKNNClassifier` or `AutoKNNRegressor`.
"""

from nearkin.report.decision_regions import plot_regions
from nearkin.report.error_plots import (
    plot_calibration,
    plot_confusion,
    plot_error_curve,
    plot_precision_recall,
    plot_residuals,
    plot_roc,
)
from nearkin.report.html import write_report
from nearkin.report.plots import plot_column_importances, plot_column_weights, plot_rows

__all__ = [
    "plot_calibration",
    "plot_column_importances",
    "plot_column_weights",
    "plot_confusion",
    "plot_error_curve",
    "plot_precision_recall",
    "plot_regions",
    "plot_residuals",
    "plot_roc",
    "plot_rows",
    "write_report",
]
