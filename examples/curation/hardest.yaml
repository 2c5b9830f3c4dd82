# From the top of the checkout: burnish data run examples/curation/hardest.yaml
input: examples/data/bookings.jsonl
output: runs/data/hardest.jsonl
store: runs/data/scores.sqlite
steps:
  - clean:
      eval_sets: [examples/data/booking_pairs.jsonl]
  - score:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
  - select:
      count: 32
      weights: {difficulty: 2, diversity: 1}
