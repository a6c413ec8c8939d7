import numpy as np
import pytest

from nearkin.model.scenarios import LaterRows, Scenario, assign_scenarios, find_scenario
from nearkin.preprocessing.dataframes import read_training_dataset

FIRST, SECOND = LaterRows(0, 10.0), LaterRows(1, 10.0)


def create_scenarios(*condition_sets):
    return [Scenario((), conditions=conditions) for conditions in ((), *condition_sets)]


@pytest.mark.parametrize(
    ("condition_sets", "expected"),
    [
        ([], [0, 0, 0, 0, 0]),
        ([(FIRST,), (SECOND,), (FIRST, SECOND)], [0, 1, 2, 3, 0]),
        ([(FIRST, SECOND), (FIRST,), (SECOND,)], [0, 2, 3, 1, 0]),
    ],
)
def test_assign_scenarios_selects_most_specific_match(condition_sets, expected):
    queries = read_training_dataset(np.array([[10, 10], [11, 0], [0, 11], [11, 11], [np.nan, 0]]))
    assert assign_scenarios(create_scenarios(*condition_sets), queries).tolist() == expected


def test_find_scenario_matches_condition_types():
    assert find_scenario(create_scenarios((FIRST,)), LaterRows) == 1
    assert find_scenario(create_scenarios(), LaterRows) is None
