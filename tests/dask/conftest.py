import pytest

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


def start_cluster(directory, **options):
    """Start two single-threaded workers on the loopback interface, with no dashboard."""
    return distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=directory,
        silence_logs=False,  # Silencing would reach the handler of `caplog` too, for as long as the cluster lives.
        **options,
    )


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def small_client(tmp_path):
    """Yield a client whose workers spill managed data above 1.2 MB to disk, regardless of process memory."""
    disabled_limits = {f"distributed.worker.memory.{action}": False for action in ("spill", "pause", "terminate")}
    with (
        dask.config.set(disabled_limits),
        start_cluster(tmp_path, processes=False, protocol="tcp://", memory_limit=2e6) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
