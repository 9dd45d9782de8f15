"""Concurrency is shown by legs that wait for each other, never by a clock."""

import asyncio
import subprocess
import sys
import threading

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from support import Fixed, fixed, fused, ids, notes

from hybrid_rrf import HybridRRFRetriever, LegError, llama_index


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
from hybrid_rrf import HybridRRFRetriever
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
