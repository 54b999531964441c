import random

from qwlab.cache.key import CacheKey

PAGE, PAGES = 4, 6


def chain(key, tokens):
    digests = []
    key.extend_chain(digests, tokens, PAGES // 2, PAGE)
    key.extend_chain(digests, tokens, PAGES, PAGE)
    return digests


def test_two_keys_share_exactly_the_pages_before_their_first_difference():
    source, tokens, shared = random.Random(0), list(range(PAGE * PAGES)), set()

    def any_key():
        changes = {(source.choice([0, 3, 4, 11, 20]), source.choice([b"a", b"b"])) for _ in range(source.randrange(3))}
        return CacheKey(source.choice([0, 0, 0, 1]), source.choice([b"", b"", b"", b"lora"]), tuple(sorted(changes)))

    for _ in range(500):
        one, other = any_key(), any_key()
        same = [a == b for a, b in zip(chain(one, tokens), chain(other, tokens), strict=True)]
        assert same == [(page + 1) * PAGE <= one.agreement(other) for page in range(PAGES)]
        shared.add(sum(same))
    assert shared == {0, 1, 2, 5, 6}
