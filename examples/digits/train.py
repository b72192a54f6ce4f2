"""Train a model and write it to outputs/model. This script knows nothing of Rayflow."""

import argparse
import sys
from pathlib import Path

import yaml

# So that it also runs without `pip install -e .`.
sys.path.insert(0, str(Path(__file__).parent / "src"))

from digits import model


def main(config_file="configs/small.yaml", **overrides):
    config = yaml.safe_load(Path(config_file).read_text()) | overrides
    model.save(model.fit(config), config, folder := Path("outputs/model"))
    print(f"Wrote {folder}, whose accuracy is {model.accuracy(folder):.3f}")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="configs/small.yaml")
    main(parser.parse_args().config)
