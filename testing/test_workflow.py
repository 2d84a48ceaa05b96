"""What `actionlint` cannot know about the GitHub workflow: its rules, and its scripts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
import torch
import yaml

ROOT = Path(__file__).parent.parent
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/tests.yml").read_text())
JOBS = WORKFLOW["jobs"]
ACTIONS = [yaml.safe_load(path.read_text())["runs"] for path in ROOT.glob(".github/actions/*/*")]


def script(job):
    return next(step["run"] for step in JOBS[job]["steps"] if "run" in step)


def test_every_shard_has_a_job():
    count = int(re.search(r'--shard "\$SHARD/(\d+)"', script("simulator"))[1])
    assert JOBS["simulator"]["strategy"]["matrix"] == {"shard": list(range(1, count + 1))}


def test_the_required_check_waits_for_every_job():
    assert {*JOBS["summary"]["needs"], "summary"} == set(JOBS)
    assert JOBS["summary"]["if"] == "always()"


def test_forks_do_not_reach_the_gpus():
    assert set(WORKFLOW[True]) == {"push", "pull_request"}  # YAML reads `on` as a boolean.
    ours = [job for job in JOBS.values() if "self-hosted" in job["runs-on"]]
    assert len(ours) == 2
    for job in ours:
        assert "github.event.pull_request.head.repo.full_name == github.repository" in job["if"]


def test_jobs_can_only_read_and_no_expression_is_pasted_into_a_script():
    assert WORKFLOW["permissions"] == {}
    assert all(job["permissions"] == {"contents": "read"} for job in JOBS.values())
    for step in (step for job in [*JOBS.values(), *ACTIONS] for step in job["steps"]):
        assert "${{" not in step.get("run", "")
        if step.get("uses", "").startswith("actions/checkout"):
            assert step["with"]["persist-credentials"] is False


def test_the_docs_job_names_tests_that_exist():
    named = re.findall(r"(testing/\S+\.py)(?:::(\w+))?", script("docs"))
    assert named
    for file, test in named:
        assert f"def {test}" in (ROOT / file).read_text("utf-8")


@pytest.mark.parametrize(
    ("files", "base", "code"),
    [
        (["README.md", "docs/a b.md", "docs/images/c.png"], "HEAD^1", "false"),
        (["README.md", "tilelang_mfma/arch.py"], "HEAD^1", "true"),
        (["docs/generate.py"], "HEAD^1", "true"),
        (["README.md"], "0" * 40, "true"),
    ],
)
def test_only_a_change_to_the_docs_alone_skips_the_tests(files, base, code, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("changed")
    commit = "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m test"
    history = f"git init -q; {commit}; git add .; {commit}\n"
    environment = {"PATH": os.environ["PATH"], "BASE": base, "GITHUB_OUTPUT": "output"}
    subprocess.run(
        ["bash", "-ec", history + script("changes")], cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "output").read_text() == f"code={code}\n"


def test_the_gpu_job_keeps_the_runners_torch_and_triton(tmp_path):
    subprocess.run([sys.executable, ROOT / ".github/scripts/environment.py", tmp_path], check=True)
    find = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    found = subprocess.check_output([tmp_path / "bin/python", "-c", find], text=True)
    assert found.strip() == torch.__file__
    project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    assert not [name for name in wanted if name.startswith(("triton", "torch=="))]


def test_a_job_runs_the_oldest_torch_that_pip_admits():
    project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (version,) = (
        s["with"]["torch"] for s in JOBS["oldest-torch"]["steps"] if "install" in s.get("uses", "")
    )
    assert f"torch>={version.removesuffix('.0')}" in project["dependencies"]
    assert "--device=standin" in script("oldest-torch")


def summarize(folder):
    command = [sys.executable, ROOT / ".github/scripts/summary.py", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_summary_adds_up_the_reports_and_keeps_their_text_as_text(tmp_path):
    (tmp_path / "shard-1.xml").write_text(
        '<testsuites><testsuite><testcase name="a" time="1.5"/><testcase name="b"><skipped/>'
        '</testcase><testcase name="c"><error message="setup"/></testcase></testsuite></testsuites>'
    )
    (tmp_path / "shard-2.xml").write_text(
        '<testsuite><testcase name="d" time="2.5"/><testcase classname="m" name="e[&lt;b&gt;]">'
        '<failure message="1 != 2&#10;&#10;# x"/></testcase></testsuite>'
    )
    page = summarize(tmp_path).stdout
    assert "<td>All</td><td>2</td><td>2</td><td>1</td><td>4</td>" in page
    assert "<code>shard-2: m.e[&lt;b&gt;]</code>: <code>1 != 2 # x</code>" in page


def test_the_summary_fails_when_no_test_ran(tmp_path):
    result = summarize(tmp_path)
    assert result.returncode == 1
    assert "no test ran" in result.stderr
