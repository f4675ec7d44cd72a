"""What a mixer that is not attention says where layers.py asks about attention."""

from abc import ABC, abstractmethod

from kvbaton.common.model.matrices import TpRank


class WithoutAttention(ABC):
    rope = None
    rope_table = None
    window = None
    pair_operations = 0
    source_layer = None

    @abstractmethod
    def local_heads(self, tp: TpRank) -> range: ...

    def cache_heads(self, tp: TpRank) -> range:
        return self.local_heads(tp)

    def queries_per_kv(self, tp: TpRank) -> int:
        return 1
