import pytest

from tests.launch.sites import Cluster, Site, why_no_cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    if reason := why_no_cluster():
        pytest.skip(reason)
    made = Cluster(tmp_path_factory.mktemp("cluster"))
    yield made
    made.do("down")


@pytest.fixture
def site(request, tmp_path):
    """Local, unless a test asks for other runners with `on`."""
    runner = getattr(request, "param", "local")
    folder = tmp_path / "é, 100%h $job's"
    folder.mkdir()
    made = Site(folder, runner, None if runner == "local" else request.getfixturevalue("cluster"))
    yield made
    made.close()
