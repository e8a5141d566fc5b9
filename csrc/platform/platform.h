// Kernels are written against these names alone. nvcc builds them for a GPU; any other compiler
// builds the same code for host threads, which is how it is tested without one.
#pragma once

#ifdef __CUDACC__
#include "csrc/platform/cuda/launch.h"
#include "csrc/platform/cuda/memory.h"
#include "csrc/platform/cuda/numeric.h"
#include "csrc/platform/cuda/ring.h"
#include "csrc/platform/cuda/team.h"
#include "csrc/platform/cuda/wire.h"
#else
#include "csrc/platform/host/launch.h"
#include "csrc/platform/host/memory.h"
#include "csrc/platform/host/numeric.h"
#include "csrc/platform/host/ring.h"
#include "csrc/platform/host/team.h"
#include "csrc/platform/host/wire.h"
#endif
