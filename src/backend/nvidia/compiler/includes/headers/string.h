// NVRTC has memcpy and memset built in. The rest are templates, so that a file's own versions win.
#pragma once
#include <gpu-futures/stddef.h>

template <class = void> size_t strlen(const char* text) {
  size_t len = 0;
  while (text[len]) len++;
  return len;
}

template <class = void> int strcmp(const char* a, const char* b) {
  while (*a && *a == *b) a++, b++;
  return (unsigned char)*a - (unsigned char)*b;
}

template <class = void> int memcmp(const void* a, const void* b, size_t len) {
  for (size_t i = 0; i < len; i++)
    if (int difference = ((const unsigned char*)a)[i] - ((const unsigned char*)b)[i])
      return difference;
  return 0;
}

namespace std { using ::memcmp; using ::memcpy; using ::memset; using ::strcmp; using ::strlen; }
