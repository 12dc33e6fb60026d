from functools import partial

from tilestream.core.user_code import code_identity


def segment(image, threshold, model=None):
    return image < threshold


def test_the_arguments_of_a_partial_are_part_of_its_identity():
    models = object(), object()
    first, same = (partial(segment, threshold=200, model=model) for model in models)
    other = partial(segment, threshold=220, model=models[0])
    assert code_identity(first) == code_identity(same)
    assert len({code_identity(each) for each in (first, other, segment)}) == 3
