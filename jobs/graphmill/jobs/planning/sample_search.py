"""Looking for each model's samples, and for the tokenizer that reading them takes."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from posixpath import basename, dirname, join, splitext

from graphmill.engine.errors import ConfigError
from graphmill.jobs.mirror.server_files import is_known
from graphmill.jobs.planning.discover import Listing, SourceContents
from graphmill.jobs.planning.samples import SampleIndex, Samples, own_folders
from graphmill.jobs.stores import Entry, Readable, normalize, open_source


class SampleSearch:
    """One run's search. `suffixes` are those of the files that plugins read, such as `.txt`."""

    def __init__(self, suffixes: Collection[str]) -> None:
        self._suffixes = suffixes
        self._root, self._listed = cache(self._index_root), cache(self._index_listing)
        self._common, self._above = cache(_common_samples), cache(_known_files_above)
        self._beside, self._known = cache(self._index_source), cache(_known_files)

    def find(
        self, found: SourceContents, model: str, root: str | None, given: Collection[str] = ()
    ) -> Samples | None:
        """The model's samples. If the files `given` are its inputs, only their companions."""
        samples = Samples(found.root, {}) if given else None
        if root and not samples:
            samples = self._root(root).by_name(found.output_name(model), found.output_names)
        if not (samples := samples or self._beside(found).beside(model, found.listing.models)):
            return None
        names: Iterable[str] = given or samples.stamps
        if any(splitext(name)[1].lower() in self._suffixes for name in names):
            samples = replace(samples, companions=self.companions(found, model))
        return samples if samples.stamps or samples.companions else None

    def find_for_file(self, model: Path, root: str | None) -> Samples | None:
        """The samples for a file that is optimized by itself."""
        parts = Path(normalize(str(model))).parts
        names = ["/".join(parts[at:]) for at in range(1, len(parts))]
        for name in names if root else ():  # a job's source could begin at any folder above it
            if named := self._root(root).by_name(name, frozenset()):
                return named
        depth = len(own_folders(names[0]))
        store, name = open_source(str(Path(*parts[:-depth]))), names[-depth]
        entries = store.list(f"{splitext(name)[0]}.samples")
        for folder in own_folders(name):
            entries |= store.list(folder, recursive=False) | _common_folders(store, folder)
        models = frozenset(file for file in entries if file.endswith(".onnx"))
        return SampleIndex(store.location, entries, self._suffixes).beside(name, models)

    def companions(self, found: SourceContents, model: str) -> dict[str, str]:
        """The stamps of the tokenizers and configurations beside a model, the nearest last."""
        stamps = {} if dirname(model) else {**self._above(found.root)}
        for folder in reversed(own_folders(model)):
            stamps |= self._known(found.listing).get(folder, {})
        return stamps

    def _index_root(self, root: str) -> SampleIndex:
        if not (listing := Listing(normalize(root), True, ())).entries:
            raise ConfigError(f"samples: {root} is missing or empty")
        return self._index_listing(listing)

    def _index_listing(self, listing: Listing) -> SampleIndex:
        return SampleIndex(listing.root, listing.entries, self._suffixes)

    def _index_source(self, found: SourceContents) -> SampleIndex:
        """The samples beside the models, whose folders a listing of one level has not entered."""
        if (listing := found.listing).is_recursive:
            return self._listed(listing)
        stems, store = [splitext(model)[0] for model in found.models], listing.store
        entries = {n: listing.entries[n] for s in stems for n in listing.starting_with(f"{s}.")}
        for listed in store.each(store.list, [f"{stem}.samples" for stem in stems]):
            entries |= listed
        return SampleIndex(found.root, entries | self._common(listing), self._suffixes)


def _common_samples(listing: Listing) -> dict[str, Entry]:
    """The files at the top that are samples for any model there."""
    entries = {name: listing.entries[name] for name in listing.starting_with("samples.")}
    return entries | _common_folders(listing.store, "")


def _common_folders(store: Readable, folder: str) -> dict[str, Entry]:
    entries = store.list(join(folder, "samples"))
    test_data = (store.list(join(folder, f"test_data_set_{n}")) for n in count())
    for found in takewhile(bool, test_data):
        entries |= found
    return entries


def _known_files(listing: Listing) -> dict[str, dict[str, str]]:
    """The stamps of the files that servers know by name, by their folder and their location."""
    folders: dict[str, dict[str, str]] = {}
    for name in (name for name in listing.names if is_known(basename(name))):
        stamps = folders.setdefault(dirname(name), {})
        stamps[listing.store.locate(name)] = listing.entries[name].stamp
    return folders


def _known_files_above(root: str) -> dict[str, str]:
    """A source such as `hf://OWNER/REPO/onnx/model.onnx` has its tokenizer outside its root."""
    with suppress(ConfigError, PermissionError):  # there is no such folder, or it is not ours
        for above in own_folders(f"{root}/model.onnx")[1:]:
            entries = (store := open_source(above)).list(recursive=False).items()
            return {store.locate(name): entry.stamp for name, entry in entries if is_known(name)}
    return {}
