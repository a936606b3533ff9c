"""These tests are skipped together where Flax cannot be imported."""

from tests.optional import require

require("flax")
