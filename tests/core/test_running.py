"""Concurrency is shown by legs that wait for each other, never by a clock."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextvars import ContextVar

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from support import Fixed, WordEmbeddings, fixed, fused, ids, notes

from hybrid_rrf import HybridIndex, HybridRRFRetriever, LegError, llama_index
from hybrid_rrf.adapters import as_leg
from hybrid_rrf.retriever import MOST_COMPUTING, MOST_WAITING

pytestmark = pytest.mark.usefixtures("no_garbage_collection")


class Blocking(BaseRetriever):
    def __init__(self, before):
        super().__init__()
        self.before = before

    def _retrieve(self, query_bundle):
        self.before()
        return [NodeWithScore(node=TextNode(id_="b", text="b"))]


async def inside_a_loop(legs, **settings):
    return HybridRRFRetriever(retrievers=legs, **settings).invoke("q")


CALLS = {
    "invoke": lambda legs, **s: HybridRRFRetriever(retrievers=legs, **s).invoke("q"),
    "ainvoke": lambda legs, **s: asyncio.run(HybridRRFRetriever(retrievers=legs, **s).ainvoke("q")),
    "batch": lambda legs, **s: HybridRRFRetriever(retrievers=legs, **s).batch(["q"])[0],
    "abatch": lambda legs, **s: asyncio.run(HybridRRFRetriever(retrievers=legs, **s).abatch(["q"]))[
        0
    ],
    "running loop": lambda legs, **s: asyncio.run(inside_a_loop(legs, **s)),
    "retrieve": lambda legs, **s: llama_index.HybridRRFRetriever(legs, **s).retrieve("q"),
    "aretrieve": lambda legs, **s: asyncio.run(
        llama_index.HybridRRFRetriever(legs, **s).aretrieve("q")
    ),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def fail():
    raise ConnectionError("store is down")


@every_call
def test_legs_run_at_the_same_time(call):
    meeting = threading.Barrier(3, timeout=30)
    nested = HybridRRFRetriever(retrievers=[fixed("c", before=meeting.wait)])
    assert ids(call([fixed("a", before=meeting.wait), Blocking(meeting.wait), nested])) == [
        "a",
        "b",
        "c",
    ]


async def test_the_queries_of_a_batch_run_at_the_same_time():
    meeting = threading.Barrier(4, timeout=30)
    retriever = HybridRRFRetriever(
        retrievers=[fixed("a", before=meeting.wait), Blocking(meeting.wait)]
    )
    assert retriever.batch(["p", "q"]) == await retriever.abatch(["p", "q"])


@every_call
def test_timeout(call):
    release = threading.Event()
    legs = {"quick": fixed("a"), "stuck": Blocking(release.wait)}
    try:
        with pytest.raises(TimeoutError, match=r"'stuck'.*timeout"):
            call({"stuck": legs["stuck"]}, timeout=0.05)
        [hit] = call(legs, timeout=0.5, on_error="degrade")
        assert "'stuck'" in notes(hit)
    finally:
        release.set()


@every_call
def test_failures(call):
    legs = {"good": fixed("a", "c"), "bad": Blocking(fail)}
    with pytest.raises(LegError, match=r"'bad' failed.*store is down") as raised:
        call(legs)
    assert isinstance(raised.value.__cause__, ConnectionError)
    degraded = call(legs, on_error="degrade")
    assert ["'bad' failed" in notes(hit) for hit in degraded] == [True, True]
    with pytest.raises(LegError, match=r"'bad'.*'worse'"):
        call({"bad": Blocking(fail), "worse": fixed(before=fail)}, on_error="degrade")


def test_a_leg_of_weight_zero_is_not_called():
    assert ids(fused(fixed("a"), fixed("b", before=fail), weights=[1, 0])) == ["a"]


async def test_an_async_leg_runs_on_the_callers_loop_and_is_cancelled_when_late():
    loop, cancelled = asyncio.get_running_loop(), asyncio.Event()

    class AsyncOnly(Fixed):
        async def _aget_relevant_documents(self, query, *, run_manager):
            assert asyncio.get_running_loop() is loop
            try:
                await asyncio.sleep(0 if query == "quick" else 600)
            except asyncio.CancelledError:
                cancelled.set()
                raise
            return [Document("x", id="a")]

    leg = AsyncOnly(documents=[], before=fail)
    assert ids(await HybridRRFRetriever(retrievers=[leg]).ainvoke("quick")) == ["a"]
    with pytest.raises(TimeoutError):
        await HybridRRFRetriever(retrievers=[leg], timeout=0.2).ainvoke("slow")
    await asyncio.wait_for(cancelled.wait(), 30)


def test_a_hung_leg_does_not_keep_the_process_alive():
    program = """
import time
from hybrid_rrf.adapters import Leg
from hybrid_rrf import HybridIndex, HybridRRFRetriever
class Hung(Leg):
    def search(self, request): time.sleep(600)
try: HybridRRFRetriever({"hung": Hung()}, timeout=0.01).search("q")
except TimeoutError: print("gave up")
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], timeout=60).strip() == b"gave up"
    )


@pytest.mark.parametrize(
    ("query", "message"), [(None, "must be a string"), ("x" * 100_001, "limit")]
)
def test_bad_queries(query, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HybridRRFRetriever(retrievers=[fixed("a")]).search(query)


async def test_cancelling_a_call_cancels_its_async_legs():
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def leg(query):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    call = asyncio.create_task(HybridRRFRetriever([RunnableLambda(leg)]).ainvoke("pump"))
    await started.wait()
    call.cancel()
    await asyncio.wait_for(cancelled.wait(), 30)
    assert call.cancelled()


@every_call
def test_a_late_async_leg_is_cancelled_whoever_calls(call):
    cancelled = threading.Event()

    async def stuck(query, depth, filter):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    nested = HybridRRFRetriever([as_leg(stuck)])
    assert ids(call([fixed("a"), nested], timeout=0.5, on_error="degrade")) == ["a"]
    assert cancelled.wait(30)


class Hanging(InMemoryVectorStore):
    """A store whose searches hang while it is `down`, until they are released."""

    def __init__(self):
        super().__init__(WordEmbeddings())
        self.down, self.release, self.asked = True, threading.Event(), []

    def similarity_search(self, query, k=4, **arguments):
        self.asked.append(query)
        if self.down:
            self.release.wait()
        return [Document("b", id="b")]


@pytest.fixture
def hanging():
    store = Hanging()
    yield store
    store.release.set()


def until_both_answer(retriever):
    for _ in range(600):
        if len(retriever.invoke("q")) == 2:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("old_calls_return", [True, False])
async def test_a_hung_leg_holds_few_threads_and_is_used_again(hanging, old_calls_return):
    def per_request():
        legs = [fixed("a"), hanging.as_retriever()]
        return HybridRRFRetriever(legs, timeout=3, on_error="degrade")

    before = threading.active_count()
    answers = await asyncio.gather(*(per_request().ainvoke("q") for _ in range(300)))
    answers += [per_request().invoke("q") for _ in range(50)]
    assert all(ids(hits) == ["a"] and "Degraded" in notes(hits[0]) for hits in answers)
    assert len(hanging.asked) < 200
    assert threading.active_count() - before < 250

    healthy = Hanging()  # of the same class, and under the same name
    healthy.down = hanging.down = False
    assert ids(HybridRRFRetriever([healthy.as_retriever()], timeout=30).invoke("q")) == ["b"]
    if old_calls_return:
        hanging.release.set()
    assert until_both_answer(per_request())
    assert [len(per_request().invoke("q")) for _ in range(20)] == [2] * 20


ASYNC_CALLS = {
    "ainvoke": lambda legs: HybridRRFRetriever(legs).ainvoke,
    "aretrieve": lambda legs: llama_index.HybridRRFRetriever(legs).aretrieve,
    "asearch": lambda legs: HybridRRFRetriever(legs).asearch,
}
every_async_call = pytest.mark.parametrize("make", ASYNC_CALLS.values(), ids=ASYNC_CALLS)


@every_async_call
async def test_calls_that_wait_all_overlap(make):
    call = make([fixed("a", before=threading.Barrier(MOST_WAITING, timeout=60).wait)])
    assert all(await asyncio.gather(*(call("q") for _ in range(4 * MOST_WAITING))))


@every_async_call
async def test_calls_take_turns_and_nested_ones_share_a_turn(make):
    running_now, most = [], []

    def work():
        running_now.append(1)
        most.append(len(running_now))
        time.sleep(0.01)
        running_now.pop()

    inner = HybridRRFRetriever([fixed("a", before=work)])

    async def outer(query, depth, filter):
        return await inner.ainvoke(query)

    call = make([as_leg(outer)])
    calls = [asyncio.create_task(call("q")) for _ in range(4 * MOST_WAITING)]
    await asyncio.sleep(0)
    for cancelled in calls[2 * MOST_WAITING :]:  # while they wait, which must cost no turn
        cancelled.cancel()
    assert all(await asyncio.wait_for(asyncio.gather(*calls[: 2 * MOST_WAITING], call("q")), 60))
    assert max(most) <= MOST_WAITING


async def test_few_calls_that_only_compute_run_at_once():
    running_now, most = [], []

    def work(query, depth, filter):
        running_now.append(1)
        most.append(len(running_now))
        time.sleep(0.02)
        running_now.pop()
        return ["a"]

    leg = as_leg(work)
    leg.may_wait = False
    retriever = HybridRRFRetriever([leg])
    assert all(await asyncio.gather(*(retriever.ainvoke("q") for _ in range(MOST_WAITING))))
    assert max(most) <= MOST_COMPUTING
    assert not any(leg.may_wait for leg in HybridIndex().legs.values())


async def test_calls_that_hang_without_a_timeout_do_not_stop_others():
    release = threading.Event()
    stuck = HybridRRFRetriever([fixed("b", before=release.wait)])
    calls = asyncio.gather(*(stuck.ainvoke("q") for _ in range(MOST_WAITING + 2)))
    try:
        other = asyncio.create_task(HybridRRFRetriever([fixed("a")]).ainvoke("q"))
        assert ids(await asyncio.wait_for(other, 30)) == ["a"]
    finally:
        release.set()
        await calls


@every_call
@pytest.mark.parametrize("timeout", [None, 30])
def test_context_variables_reach_the_legs(call, timeout):
    user, seen = ContextVar("user"), []
    user.set("acme")
    legs = [fixed(name, before=lambda: seen.append(user.get())) for name in "ab"]
    call(legs, timeout=timeout)
    assert seen == ["acme", "acme"]


def test_a_batch_keeps_its_order_and_its_errors():
    def search(query, depth, filter):
        time.sleep(0.02)
        return [{"id": str(1 / int(query)), "text": query}]

    retriever, queries = HybridRRFRetriever([as_leg(search)]), [str(n) for n in range(40, -1, -1)]
    *answers, error = retriever.batch(queries, return_exceptions=True)
    assert [hits[0].page_content for hits in answers] == queries[:-1]
    assert isinstance(error, LegError)
    with pytest.raises(LegError, match="ZeroDivisionError"):
        retriever.batch(queries)
    assert retriever.batch([]) == asyncio.run(retriever.abatch([])) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_searches():
    program = """
import asyncio, os
from hybrid_rrf import HybridIndex, HybridRRFRetriever
from hybrid_rrf.adapters import as_leg
async def search(query, depth, filter): return [query]
retriever = HybridRRFRetriever([as_leg(search)], timeout=20)
def ask(): return len([*retriever.batch(["p", "q"]), *asyncio.run(retriever.ainvoke("q"))])
ask()
if os.fork() == 0: os._exit(ask())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=90).strip() == b"3"


async def test_a_hung_reranker_holds_few_threads(hanging):
    class Reranker:
        def score(self, query, texts):
            return [len(hanging.similarity_search(query))] * len(texts)

    model = Reranker()

    def per_request():
        return HybridRRFRetriever([fixed("a")], rerank=model.score, timeout=3, on_error="degrade")

    answers = await asyncio.gather(*(per_request().ainvoke("q") for _ in range(300)))
    assert all("'rerank' failed" in notes(hit) for [hit] in answers)
    assert len(hanging.asked) < 200


async def test_blocking_runnables_do_not_queue_for_the_loops_own_threads():
    meeting = threading.Barrier(2 * MOST_WAITING, timeout=30)
    function = RunnableLambda(lambda query: [meeting.wait(), Document("a", id="a")][1:])
    chain = fixed("b", before=meeting.wait) | RunnableLambda(list)
    retriever = HybridRRFRetriever([function, chain])
    answers = await asyncio.gather(*(retriever.ainvoke("q") for _ in range(MOST_WAITING)))
    assert all(ids(hits) == ["a", "b"] for hits in answers)


async def test_calls_that_hang_do_not_shut_out_later_ones_to_the_same_leg():
    release = asyncio.Event()

    async def search(query, depth, filter):
        if query == "hangs":
            await release.wait()
        return [{"id": "a", "text": "a"}]

    retriever = HybridRRFRetriever([as_leg(search)])
    calls = asyncio.gather(*(retriever.ainvoke("hangs") for _ in range(MOST_WAITING)))
    try:
        assert ids(await asyncio.wait_for(asyncio.create_task(retriever.ainvoke("q")), 30)) == ["a"]
    finally:
        release.set()
        await calls
