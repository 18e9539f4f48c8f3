"""A graph with what each backend must do with it."""

from dataclasses import dataclass, field

from support.graphs import Graph, as_list

LIBRARIES = ("cblas", "cublas", "hipblas")


@dataclass
class Case:
    build: callable
    # The backends that must offload every matmul. Others may decline, but not be wrong.
    taken_by: tuple = LIBRARIES
    # What the first matmul fuses on each backend that is named.
    fused: dict = field(default_factory=dict)
    # One compiled module runs at each of these.
    sizes: tuple = ({},)

    def run(self, platform):
        graph = Graph(**self.sizes[0])
        outputs = self.build(graph)
        is_supported = not platform.lacks_a_feature(graph.module(as_list(outputs)))
        is_taken = is_supported and platform.backend in self.taken_by
        report = platform.check(graph, outputs, is_taken or None)
        if is_supported and platform.backend in self.fused:
            assert report.entries[0].fused == self.fused[platform.backend]
        if len(self.sizes) > 1:
            vm = platform.load(platform.offload(graph.module(as_list(outputs))))
            for sizes in self.sizes[1:]:
                graph = Graph(**sizes)
                platform.verify(vm, graph, self.build(graph))
