"""What every trainer shares. docs/design.md gives the order in which its folders may import."""

import sys

from common.moved import OldPaths

sys.meta_path.insert(0, OldPaths())
