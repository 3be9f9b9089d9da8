"""A strategy for arrays of every type that the protocol has."""

from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from guard.tensors import DTYPES

shapes = array_shapes(max_dims=4, max_side=3)
# tritonclient drops a text's trailing NUL characters.
texts = arrays(object, shapes, elements=st.text(max_size=4).map(lambda text: text.rstrip("\0")))
tensors = arrays(st.sampled_from(list(DTYPES.values())), shapes) | texts
