# For a change of image or driver: bus bandwidth by collective and size of message, within a node and between two.
steps: 4
timing: {enabled: true, steps: 10}
matrix:
  scenario: [network]
  parallel: [ddp]
  nodes: [1, 2]
