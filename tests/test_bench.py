"""tools/bench's bookkeeping, on peers that report set times."""

import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1] / "tools/bench"


def bench(folder, seconds, *arguments):
    (folder / "limit.py").write_text("""print('{"gflops": 200}')""")
    (folder / "peers.py").write_text(f"""print('{{"step_s": {seconds}, "peak_rss_mib": 900}}')""")
    command = [sys.executable, BENCH, "--peers", folder, "--record", folder / "rounds", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_recorded_and_new_rounds_share_one_table(tmp_path):
    bench(tmp_path, 2, "ddp", "--rounds=1").check_returncode()
    resumed = bench(tmp_path, 4, "ddp", "--rounds=2")
    assert "| ddp | 3.00 | 2.00 to 4.00 |" in resumed.stdout, resumed.stderr

    other_work = bench(tmp_path, 4, "ddp", "--rounds=3", "--shape=wide")
    assert other_work.returncode == 1
    assert "measured with other sizes; name a new file" in other_work.stderr
