// Not fitted on hardware of its own. tools/cost_fit replaces this file.
#include "plan/cost/tables/avx2.inc"
