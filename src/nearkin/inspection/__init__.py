"""Inspection of a fitted model: explanations of predictions, novelty detection, and summaries.

explanation.py          the public `Explanation`, and `explain_queries`
attribution.py          the training rows and weights whose weighted sum is a prediction
explanation_view.py     an explanation as text, and as HTML with the template page.html
novelty.py              the distance from a query to the training rows, and the warning about far queries
column_profile.py       each column's range, ranks and importance; decoding and formatting of its values
validation_summary.py   held-out results for display: ranking of the positive class, and the error on later rows
"""
