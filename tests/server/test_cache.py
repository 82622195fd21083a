import weakref
from concurrent.futures import ThreadPoolExecutor

from gradwire_server import cache as module
from gradwire_server.cache import ANONYMOUS, Cache


def filled(keys, capacity, client="", **options):
    cache = Cache(capacity, **options)
    for key in keys:
        cache.put(key, key.upper(), 10, client)
    return cache


def test_the_least_recently_used_makes_room():
    cache = filled("abc", 30)
    assert (cache.get("a"), cache.peek("b"), cache.get("z")) == ("A", "B", None)
    cache.put("d", "D", 10)
    assert (cache.keys_of(), cache.nbytes, cache.evictions) == (["c", "a", "d"], 30, 1)


def test_a_value_is_replaced_even_by_one_too_large_to_keep():
    cache = filled("ab", 30)
    cache.put("a", "new", 20)
    assert (cache.get("a"), cache.nbytes) == ("new", 30)
    cache.put("a", "newer", 31)
    assert (cache.keys_of(), cache.nbytes, cache.evictions) == (["b"], 10, 0)


def test_whoever_holds_the_most_makes_room():
    cache = filled("a", 40, "modest")
    for key in "bcdefgh":
        cache.put(key, key, 10, "greedy")
    assert (cache.keys_of("modest"), cache.keys_of("greedy")) == (["a"], ["f", "g", "h"])


def test_only_anonymous_clients_share_entries():
    cache = filled("a", 40, ANONYMOUS + "1")
    cache.put("b", "B", 10, "named")
    assert [cache.get("a", client) for client in (ANONYMOUS + "2", "named")] == ["A", None]
    assert [cache.get("b", client) for client in (ANONYMOUS + "2", "named", "other")] == [None, "B", None]


def test_an_entry_expires_after_its_last_use(monkeypatch):
    now = module.time.monotonic
    cache = filled("ab", 40, seconds=100)
    with monkeypatch.context() as patch:
        patch.setattr(module.time, "monotonic", lambda: now() + 101)
        cache.get("a")
        cache.expire()
    assert (cache.keys_of(), cache.nbytes) == (["a"], 10)


def test_values_are_freed_outside_the_lock():
    cache, was_locked = Cache(10, seconds=-1), []
    for remove in lambda: cache.put("b", None, 10), lambda: cache.drop("a"), cache.expire:
        cache.put("a", set(), 10)
        weakref.finalize(cache.get("a"), lambda: was_locked.append(cache._lock.locked()))
        remove()
    assert was_locked == [False] * 3


def test_threads_share_it():
    cache = Cache(200)

    def churn(seed):
        for key in range(seed, 5000):
            cache.put(key % 37, key % 37, 10)
            assert cache.get(key % 31) in (None, key % 31)
            cache.drop(key % 41)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert cache.nbytes == 10 * len(cache.keys_of()) <= 200
