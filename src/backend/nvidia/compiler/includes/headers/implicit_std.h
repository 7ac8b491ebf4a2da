// The part of namespace std that nvcc also declares in every file. It is slow, and needs libcu++.
#pragma once
#include <gpu-futures/limits>
#include <gpu-futures/type_traits>
#include <gpu-futures/utility>
