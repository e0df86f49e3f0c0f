import numpy as np
import pytest

from nerp.correctors.base import get_corrector_class

# The array names in model directories that are already released.
STORED_NAMES = {"none": ["prior"], "blend": ["prior", "seen"], "nerp": ["prior", "pairs", "tau", "delta", "intercept"]}


@pytest.mark.parametrize(("name", "stored_names"), STORED_NAMES.items())
def test_state_contains_only_declared_attributes(name, stored_names):
    state = {stored_name: index for index, stored_name in enumerate(stored_names)}
    corrector = get_corrector_class(name)()
    corrector.load_state(state)
    corrector.temporary_buffer = np.zeros(3)
    assert corrector.get_state() == state


def test_load_state_cannot_override_parameters():
    blend = get_corrector_class("blend")(bias_share=0.5)
    blend.load_state({"prior": np.zeros(2), "seen": 1, "bias_share": 9.0})
    assert blend.bias_share == 0.5
