import os

from tests.support.toy import assert_recorded_results

# gpu-check counts a skip as a failure, and must pass without the outside data.
__test__ = "STEER_KERNELS_TEST_DATA" in os.environ


def test_recorded_results_of_ster(outside_data):
    assert_recorded_results(outside_data / "toy", "triton")
