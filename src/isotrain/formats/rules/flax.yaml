# Flax's conventions to torch's.
- {match: "params.*", to: "*", optional: true}
- {match: "*.kernel", ndim: 2, to: "*.weight", transpose: true, optional: true}
# Convolutions: [*window, in, out] to [out, in, *window].
- {match: "*.kernel", ndim: 3, to: "*.weight", transpose: [2, 1, 0], optional: true}
- {match: "*.kernel", ndim: 4, to: "*.weight", transpose: [3, 2, 0, 1], optional: true}
- {match: "*.kernel", ndim: 5, to: "*.weight", transpose: [4, 3, 0, 1, 2], optional: true}
- {match: "*.scale", to: "*.weight", optional: true}
- {match: "*.embedding", to: "*.weight", optional: true}
- {match: "batch_stats.*", to: "*", optional: true}
- {match: "*.mean", to: "*.running_mean", optional: true}
- {match: "*.var", to: "*.running_var", optional: true}
