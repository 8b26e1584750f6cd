"""For a model whose cache is not understood: every token reads all those before it again."""

from tenuto.kernels.runner import Decoder
from tenuto.memory.prefix import Lineage
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.models.text.cache.base import SequenceCache
from tenuto.models.text.cache.snapshots import snapshot_objects
from tenuto.ops.work import Scope
from tenuto.state import PagePool, State
from tenuto.state.base import StateObject

NO_PAGES = PagePool()

# With no cache at all, a turn still adds its messages and tokens.
LEAST_TURN_BYTES = 16 * 1024


class NoCache(SequenceCache):
    """Its position is wherever the first wanted row is, since nothing before it needs a step."""

    is_incremental = False

    def __init__(self, decoder: Decoder, state: State) -> None:
        super().__init__(decoder, state)
        self.sequence = SequenceDescriptor(NO_PAGES)

    @staticmethod
    def objects(decoder: Decoder, pool: PagePool) -> dict[str, StateObject]:
        """They stay empty. Another version of transformers may make the cache understood."""
        return snapshot_objects(pool)

    @staticmethod
    def check(decoder: Decoder, state: State) -> None:
        pass

    @staticmethod
    def growth(decoder: Decoder, tokens: int) -> int:
        return LEAST_TURN_BYTES

    def begin(self, limit: int, prompt_end: int) -> None:
        self.sequence.seen = prompt_end - 1

    def match(self, scope: Scope, lineage: Lineage, limit: int) -> None:
        pass

    def rollback(self, limit: int) -> int:
        return self._truncate(min(limit, self.sequence.seen))

    def release(self) -> None:
        pass
