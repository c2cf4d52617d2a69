"""Projects under a gate. Their rates are set by the test, whatever the machine is doing."""

import subprocess

# Each step counts items for the time that it took.
PACE = """
    import time

    def run(gpubench, rate):
        for _ in gpubench.steps():
            start = time.perf_counter()
            time.sleep(0.002)
            gpubench.count(rate * (time.perf_counter() - start))
"""
# This also counts the time between steps, so its rate is exact. Its sides cannot take turns.
EXACT_PACE = """
    import time

    def run(gpubench, rate):
        last = time.perf_counter()
        for _ in gpubench.steps():
            time.sleep(0.002)
            now = time.perf_counter()
            gpubench.count(rate * (now - last))
            last = now
"""
QUICK = ("--gpubench-tolerance=50", "--gpubench-memory-tolerance=500", "--gpubench-steps=20")


def git(folder, *args):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    command = ["git", *identity, "-c", "protocol.file.allow=always", "-c", "commit.gpgsign=false"]
    done = subprocess.run([*command, *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(folder):
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message=A change")
    return git(folder, "rev-parse", "HEAD")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def verdicts(result):
    cases = result.cases.items()
    return {name.partition("[")[0]: (c["comparison"] or {}).get("verdict") for name, c in cases}
