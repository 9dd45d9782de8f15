"""What every store that searches words in its database must do."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_suite import StoreSuite, named, teams, texts_of
from support import ids

from hybrid_rrf import HybridIndex, HybridRRFRetriever, create_text_index, llama_index
from hybrid_rrf.backends import backend_for

SYNTAX = ['"', "'", "\\", "seal'; DROP TABLE x; --", "!seal", "seal & !pump", "(seal", "seal:*"]
SYNTAX += ['"valve seal"', "seal <-> x", "-seal", "text:seal", "seal\0", "%(seal)s :seal $1 {seal}"]
CODES = {
    "A stale cache is an error. Clear the cache, since the err is that the cache is stale.": "red",
    "On start-up you may see ERR_CACHE_STALE, or a warning.": "red",
    "ERR_CACHE_STALE: the server has newer data than the copy which this machine holds.": "red",
    "Seal K-70 fits 7 pumps of type K, with 7 rings for each K.": "red",
    "Replace seal K-7 when the shaft of the older kind of pump starts to leak.": "red",
    **{f"Note {n} is about fans.": "red" for n in range(100, 130)},
}


def check_forked_workers(retriever, best_for):
    """Workers that are forked after a search, and their parent, each get their own answers."""

    def work(query):
        for _ in range(20):
            assert retriever.invoke(query)[0].page_content == best_for[query]

    own, *others = best_for
    work(own)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=[query], daemon=True) for query in others]
    for worker in workers:
        worker.start()
    work(own)
    for worker in workers:
        worker.join(30)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * len(workers)
    work(own)


class WordsSuite(StoreSuite):
    """`fill` gives a store with a text index, and `reopened` the same on another connection."""

    searches_both = False  # whether the store's own retriever is hybrid

    def reopened(self, store):
        raise NotImplementedError

    def test_nothing_is_copied_and_everything_says_so(self, monkeypatch):
        store = self.fill(named(teams()))
        create_text_index(store)  # which has nothing to do
        for lexical in ("memory", "store", "auto"):
            place = lexical.replace("auto", "store")
            for kind in (HybridRRFRetriever, llama_index.HybridRRFRetriever):
                retriever = kind.from_vector_store(store, lexical=lexical, check_model=False)
                result = retriever.search("seal")
                assert result.lexical == place
                assert result[0].metadata["rrf_legs"]["lexical"]["searched_in"] == place
                assert f"lexical={place!r}" in repr(retriever)
                assert f"lexical={place!r}" in repr(result)
            for method in ("scan", "get"):  # the hits come with the search, too
                monkeypatch.setattr(type(backend_for(store)), method, None)

    def test_another_connections_writes_show_at_the_next_query(self):
        *documents, new = named(teams() + teams({"garden hose": "red"}))
        store = self.fill(documents)
        retriever, other = HybridRRFRetriever.from_vector_store(store), self.reopened(store)
        assert retriever.search("hose").legs["lexical"] == []
        self.add(other, [new])
        assert retriever.search("hose").legs["lexical"] == [new.id]
        self.remove(other, new.id)
        assert new.id not in ids(retriever.search("hose").pool)

    def test_a_whole_question_finds_the_chunk_with_its_rare_word(self):
        texts = {f"The pump must run, so run pump {n}.": "red" for n in range(300, 600)}
        store = self.fill(named(teams(texts | {"A gasket keeps water in.": "red"})))
        index = HybridIndex.from_vector_store(store, None)
        found = index.search("Why would my pump run with no gasket?", 100)
        assert (found[0].text, len(found)) == ("A gasket keeps water in.", 100)

    def test_a_code_is_found_whole_and_its_definition_first(self):
        index, texts = HybridIndex.from_vector_store(self.fill(named(teams(CODES))), None), [*CODES]
        assert [hit.text for hit in index.search("ERR_CACHE_STALE", 2)] == [texts[2], texts[1]]
        assert index.search("K-7")[0].text == texts[4]
        assert index.search('"pump starts"')[0].text == texts[4]

    def test_no_text_is_query_syntax(self):
        index = HybridIndex.from_vector_store(self.fill(named(teams())), None)
        for query in SYNTAX:
            assert ("pump seal" in texts_of(index.search(query))) == ("seal" in query), query

    def test_a_filter_that_the_store_cannot_apply_still_finds_a_rare_tenant(self):
        texts = {f"pump pump part{n}": "blue" for n in range(200)} | {"pump of the old kind": "red"}
        index = HybridIndex.from_vector_store(self.fill(named(teams(texts))), None)
        found = index.search("pump", filter={"team": {"$like": "r%"}})
        assert texts_of(found) == ["pump of the old kind"]

    def test_an_index_has_just_the_chunks_of_its_filter(self):
        store = self.fill(documents := named(teams()))
        for lexical in ("store", "memory"):
            index = HybridIndex.from_vector_store(store, lexical=lexical, filter={"team": "blue"})
            assert len(index) == len(index.get(ids(documents))) == 2
            assert texts_of(index.as_retriever().search("seal").pool) == ["fan belt", "pump valve"]

    def test_settings_that_only_a_copy_has_are_not_ignored_in_silence(self):
        with pytest.warns(UserWarning, match='lexical="memory"'):
            HybridRRFRetriever.from_vector_store(self.fill(named(teams())), k1=2)

    def test_the_stores_own_retriever_searches_as_it_is_set_up_and_to_the_depth(self):
        texts = {f"pump part{n}": "red" for n in range(150)} | {"A Gasket, fitted.": "red"}
        retriever = HybridRRFRetriever([self.fill(named(teams(texts))).as_retriever()])
        assert len(retriever.search("pump", 100)) == 100
        assert (
            "A Gasket, fitted." in texts_of(retriever.search("gasket", 2))
        ) == self.searches_both

    def test_many_threads_get_their_own_answers(self):
        texts = [f"pump {word}" for word in ("seal", "valve", "shaft", "motor")]
        retriever = HybridRRFRetriever.from_vector_store(
            self.fill(teams(dict.fromkeys(texts, "a")))
        )
        with ThreadPoolExecutor(8) as threads:
            assert [hits[0].text for hits in threads.map(retriever.search, texts * 4)] == texts * 4
