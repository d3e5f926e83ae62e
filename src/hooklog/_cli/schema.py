"""Print the JSON Schema of rule files, for editors."""

import argparse
import json

from hooklog._core.rule_files.schema import json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> int:
    """Print the schema."""
    print(json.dumps(json_schema(), indent=2))
    return 0
