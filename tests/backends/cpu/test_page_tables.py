import pytest

from tests.backends.cpu.support import ISAS, REFERENCE
from tests.backends.page_tables import assert_tables_change_no_bit


@pytest.mark.parametrize("isa", dict.fromkeys([ISAS[0], REFERENCE]))
@pytest.mark.parametrize(("full_dim", "dtype"), [(16, "float16"), (32, "float16"), (32, "int8")])
def test_windows_in_tables_of_their_own_give_the_same_bits(isa, full_dim, dtype):
    assert_tables_change_no_bit(isa, full_dim, cache_dtype=dtype)
