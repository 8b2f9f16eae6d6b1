from benchmarks.learning.dreamer import main

main()
