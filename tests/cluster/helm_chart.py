"""Renders the chart with the real Helm."""

import json
import subprocess
import sys
from pathlib import Path

import yaml
from lab import CHECKOUT

CHART = CHECKOUT / "deploy/helm"
HELM = Path(sys.executable).with_name("helm")


def helm(*arguments, **options):
    return subprocess.run(
        [HELM, *arguments], capture_output=True, text=True, timeout=60, check=False, **options
    )


def template(values=None, *arguments, release="mnist"):
    """`values` are those of a values file, or its text."""
    text = values if isinstance(values, str) else json.dumps(values or {}, ensure_ascii=False)
    return helm("template", release, CHART, "--values", "-", *arguments, input=text)


class Release:
    def __init__(self, *arguments, **options):
        result = template(*arguments, **options)
        assert result.returncode == 0, result.stderr
        self.objects = [each for each in yaml.safe_load_all(result.stdout) if each]

    def find(self, kind, suffix=""):
        (found,) = (
            each
            for each in self.objects
            if each["kind"] == kind and each["metadata"]["name"].endswith(suffix)
        )
        return found

    def file(self, name):
        return self.find("ConfigMap")["data"][name]

    def pod(self, role):
        return self.find("Job", role)["spec"]["template"]
