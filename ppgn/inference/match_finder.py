"""Finds every match of each query, in as few views as show them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ppgn.inference.query import Query
from ppgn.inference.runner import ModelRunner
from ppgn.inference.suppression import get_matches, merge_matches
from ppgn.inference.views import ViewSelector
from ppgn.results import QueryOutput
from refcore.images.tiles import Window, Windows
from refcore.pipeline.scene import Scene

_MIN_REFINED_CANDIDATES = 192


@dataclass(frozen=True)
class MatchFinder:
    runner: ModelRunner
    views: ViewSelector
    k: int
    is_exhaustive: bool  # searches every tile of a large image, even without a candidate in it

    def find(self, queries: Sequence[Query], prior_ratios: Sequence[float]) -> list[QueryOutput]:
        """A crowd runs again with `k` candidates, and small candidates on their tiles."""
        heads, is_legacy = self.runner.network.heads, self.runner.network.config.legacy
        queries = self.views.add_all_tiles(queries) if is_legacy else list(queries)
        outputs = self._run_heads(queries, [min(self.k, heads.initial_match_count)] * len(queries))

        def refine(added: dict[int, Windows]) -> None:
            refined = [queries[index] for index in added]
            ratios = [prior_ratios[index] for index in added]
            refined = self.views.add_tiles(refined, _share_windows(refined, added.values(), ratios))
            retried = self._run_heads(refined, map(self._get_candidate_count, ratios))
            for index, query, output in zip(added, refined, retried, strict=True):
                corners, scores = get_matches(outputs[index])
                is_final = scores >= heads.final_match_score
                queries[index] = query
                outputs[index] = merge_matches((corners[is_final], scores[is_final]), output)

        def select_windows(indices: Iterable[int], dense: bool = False) -> dict[int, Windows]:
            return {
                i: windows
                for i in indices
                if (windows := self._select_windows(queries[i], outputs[i], prior_ratios[i], dense))
            }

        indices = range(len(queries))
        crowds = [i for i in indices if heads.is_crowd(get_matches(outputs[i])[1], prior_ratios[i])]
        added = dict.fromkeys(crowds, ()) | select_windows(indices)
        while added:
            refine(added)
            added = select_windows(added)
        refine(select_windows(indices, dense=True))
        return outputs

    def _select_windows(
        self, query: Query, output: QueryOutput, prior_ratio: float, dense: bool
    ) -> Windows:
        if self.is_exhaustive and not dense:
            return self.views.list_windows(query)
        return self.views.select_match_windows(query, output, prior_ratio, dense)

    def _get_candidate_count(self, prior_ratio: float) -> int:
        """For a refinement. Suppression is quadratic in it, and a long list has many crowds."""
        return min(self.k, max(round(self.k / prior_ratio), _MIN_REFINED_CANDIDATES))

    def _run_heads(self, queries: Sequence[Query], counts: Iterable[int]) -> list[QueryOutput]:
        """Each query with its count of candidates. A name needs only the instance scorer."""
        heads, outputs = self.runner.network.heads, dict[int, QueryOutput]()
        groups: dict[tuple[bool, int], dict[int, Query]] = {}
        for index, (query, count) in enumerate(zip(queries, counts, strict=True)):
            groups.setdefault((query.parsed.is_name, count), {})[index] = query
        for (is_name, count), group in groups.items():
            forward = heads.detect_names if is_name else heads.detect
            batch = self.runner.run(
                forward, [*group.values()], count, ranked=False, is_light=is_name
            )
            outputs.update(zip(group, batch, strict=True))
        return [outputs[index] for index in range(len(queries))]


def _share_windows(
    queries: Sequence[Query], windows: Collection[Windows], prior_ratios: Sequence[float]
) -> list[Windows]:
    """The names of a long list share their tiles, so that they still run as one batch."""
    shared: dict[Scene, set[Window]] = {}
    for query, own in zip(queries, windows, strict=True):
        shared.setdefault(query.scene, set()).update(own)
    return [
        tuple(sorted(shared[query.scene])) if own and ratio > 1 else own
        for query, own, ratio in zip(queries, windows, prior_ratios, strict=True)
    ]
