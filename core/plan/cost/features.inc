// What the cost model counts. A coefficient is in cycles for each, unless it is called a share.

// A tile: for each step of its loop, for each segment, and to finish it.
TILEMUL_COST(load_in_step)  // a load's share of a step, beyond the two that issue in a cycle
TILEMUL_COST(unrolled_step)  // the loop of a large outer tile
TILEMUL_COST(outer_step)  // of a small one
TILEMUL_COST(lanewise_step)
TILEMUL_COST(dot_step)
TILEMUL_COST(single_dot_step)  // of a tile with one sum
TILEMUL_COST(chain_latency)  // the least for a step that waits for the one before
TILEMUL_COST(hidden_latency)  // and for one whose neighbours overlap it
TILEMUL_COST(segment)
TILEMUL_COST(outer_tile)
TILEMUL_COST(outer_sum)  // for each register of sums
TILEMUL_COST(lanewise_tile)
TILEMUL_COST(lanewise_sum)
TILEMUL_COST(dot_tile)
TILEMUL_COST(dot_sum)
TILEMUL_COST(single_dot_tile)
TILEMUL_COST(row_of_tiles)  // for each of its rows
TILEMUL_COST(narrow_row)  // storing less than a vector
TILEMUL_COST(narrow_step)  // loading less than a vector
TILEMUL_COST(narrow_halves)  // more, for a row of a dot tile that ends in part of a vector of 16-bit numbers
TILEMUL_COST(tiny_matrix)
TILEMUL_COST(tiny_row)
TILEMUL_COST(tiny_cut_row)  // more, where cache blocks each write a part of the row
TILEMUL_COST(tiny_load)
TILEMUL_COST(shallow_row)
TILEMUL_COST(shallow_tile)  // of one row
TILEMUL_COST(shallow_sum)
TILEMUL_COST(shallow_load)
TILEMUL_COST(stationary_load)  // a vector of B
TILEMUL_COST(stationary_row)
TILEMUL_COST(stationary_sum)  // a vector of sums, read and written
TILEMUL_COST(stationary_sums_past_l1)  // and a byte of them
TILEMUL_COST(stationary_sums_past_l2)

// Packing a cache block, or unpacking one.
TILEMUL_COST(move)
TILEMUL_COST(whole_place)
TILEMUL_COST(whole_vector)
TILEMUL_COST(plane_vector)  // more, for a plane of the 3M method
TILEMUL_COST(gathered_lane)  // for each transposition
TILEMUL_COST(scattered_lane)
TILEMUL_COST(transposition)
TILEMUL_COST(short_run)
TILEMUL_COST(lane_offset)  // once in a cache block
TILEMUL_COST(converted_place)
TILEMUL_COST(converted_element)
TILEMUL_COST(converted_stray_element)  // that is not beside the one before
TILEMUL_COST(packed_past_l1)  // for each byte of a packed cache block that outgrows the cache
TILEMUL_COST(packed_past_l2)
TILEMUL_COST(packed_from_crowded_sets)
TILEMUL_COST(unpacked_to_crowded_sets)
TILEMUL_COST(packed_across)  // a byte from beyond L2 that is transposed
TILEMUL_COST(unpacked_across)
TILEMUL_COST(packed_in_tiles)  // the share of packing B that is left where tiles do it
TILEMUL_COST(packed_again)  // the share of what threads have in common that each packs for itself
TILEMUL_COST(kept_past_l2)  // a byte of a packed cache block that is used again

// What a kernel waits for the caches: for each byte, or for each step.
TILEMUL_COST(b_reread_past_l1)
TILEMUL_COST(b_reread_past_l2)
TILEMUL_COST(b_reread_beside_memory)  // where A and C stream from memory, and push B out of L2
TILEMUL_COST(rivals_of_b)  // the share of A and C that competes with B for L2
TILEMUL_COST(c_past_l1)
TILEMUL_COST(c_past_l2)
TILEMUL_COST(unused_a)  // a byte that only shares a line with A's rows
TILEMUL_COST(unused_a_past_l1)
TILEMUL_COST(dot_stalls)  // the share of these that dot products feel
TILEMUL_COST(dot_b_past_l2)  // a byte of B that a dot tile reads again
TILEMUL_COST(b_step_in_place)
TILEMUL_COST(b_near_step_miss)  // a step to a line that nothing has fetched
TILEMUL_COST(b_far_step_miss)
TILEMUL_COST(a_step_in_place)
TILEMUL_COST(a_step_miss)
TILEMUL_COST(a_line_by_steps)  // from beyond L2, where each step goes to another line
TILEMUL_COST(b_line_by_steps)
TILEMUL_COST(line_of_many_pages)  // likewise, where the steps visit more pages than the TLB holds
TILEMUL_COST(packed_line_of_many_pages)

// Set conflicts: lines a power of two apart evict each other from L1, and come in one by one.
TILEMUL_COST(b_step_conflict)  // a step of B in place
TILEMUL_COST(a_step_conflict)  // a step of A in place
TILEMUL_COST(a_rows_conflict)  // a step, if the rows of a tile share a set
TILEMUL_COST(c_rows_conflict)  // a byte of C, likewise
TILEMUL_COST(c_streams_conflict)  // a byte of C, written in many streams that share sets of L2 too

// Bringing a byte to the core. The extras are shares of that.
TILEMUL_COST(from_l3)
TILEMUL_COST(l3_run_start)  // in bytes, for each run
TILEMUL_COST(l3_scatter)  // when there are too many streams
TILEMUL_COST(from_memory)
TILEMUL_COST(memory_run_start)
TILEMUL_COST(memory_short_run)  // for runs shorter than a page
TILEMUL_COST(memory_scatter)
TILEMUL_COST(idle_streams)  // a byte from memory, for the streams that a B-stationary tile lacks
TILEMUL_COST(busy_streams)  // a byte from memory, for each row past four that delays a B-stationary tile's loads
TILEMUL_COST(written_extra)  // for C
TILEMUL_COST(refetched)  // a cache block that comes again, beside its first time
TILEMUL_COST(b_for_each_thread)  // with few cache blocks of rows, each thread reads all of B
TILEMUL_COST(continued_run)  // how much longer a run counts that the next cache block goes on with
TILEMUL_COST(packed_scatter)
TILEMUL_COST(prefetched_scatter)  // the share of it that prefetching removes
TILEMUL_COST(c_run_revisited)  // for each run, a TLB miss that no prefetch hides
TILEMUL_COST(run_revisited)

// The shares of that time which pass behind the arithmetic.
TILEMUL_COST(hidden_if_prefetched)
TILEMUL_COST(hidden_if_packed)
TILEMUL_COST(hidden_in_place)
TILEMUL_COST(hidden_in_dots)
TILEMUL_COST(hidden_in_single_dots)
TILEMUL_COST(hidden_in_lanes)
TILEMUL_COST(hidden_in_tiny)
TILEMUL_COST(hidden_in_stationary)

// Cache blocks.
TILEMUL_COST(cache_block)
TILEMUL_COST(cache_block_from_memory)  // more, where A and C stream from memory
TILEMUL_COST(edge_tiles)  // how much slower the smaller tiles of edge cache blocks are
TILEMUL_COST(c_again)  // a byte of C, for each further cache block of K
TILEMUL_COST(c_again_past_l2)
TILEMUL_COST(partial_sum)
TILEMUL_COST(partial_sum_byte)
