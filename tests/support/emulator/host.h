// Serves launches of one module's kernels over standard input and output; kernels.py is the other end.
// Each buffer gets an allocation of exactly its size, so that ASan sees any step outside it.
#pragma once

#include <type_traits>
#include <utility>

struct Argument {
  enum : Index { INTEGER, DOUBLE, BUFFER };
  Index kind, value, nbytes, misalignment;  // a buffer's value is its dtype, and an absent one has no bytes
};

constexpr int MAX_ARGUMENTS = 16;
static struct { Index kernel, blocks, shared_bytes, count; } launch;
static Argument arguments[MAX_ARGUMENTS];
static char* memory[MAX_ARGUMENTS];

template <class Parameter>
Parameter parameter(int at) {
  Index kind = std::is_same_v<Parameter, Index> ? Argument::INTEGER
               : std::is_same_v<Parameter, double> ? Argument::DOUBLE : Argument::BUFFER;
  if (arguments[at].kind != kind) fail("an argument's type is not its parameter's");
  Parameter value;
  if constexpr (std::is_base_of_v<Buffer, Parameter>) {
    static_assert(sizeof(Parameter) == 16, "the device packs a pointer and a dtype");
    value.data = arguments[at].nbytes ? memory[at] + arguments[at].misalignment : nullptr;
    value.dtype = arguments[at].value;
  } else {
    static_assert(std::is_same_v<Parameter, Index> || std::is_same_v<Parameter, double>);
    memcpy(&value, &arguments[at].value, 8);
  }
  return value;
}

template <class... Parameters, size_t... at>
void call_with(void (*kernel)(Parameters...), std::index_sequence<at...>) { kernel(parameter<Parameters>(at)...); }

template <class... Parameters>
void call(void (*kernel)(Parameters...)) {
  if (launch.count != sizeof...(Parameters)) fail("the launch has the wrong number of arguments");
  call_with(kernel, std::index_sequence_for<Parameters...>());
}

static bool receive(void* into, size_t nbytes) { return fread(into, 1, nbytes, stdin) == nbytes; }

static int serve(void (*const kernels[])()) {
  make_fibers();
  while (receive(&launch, sizeof launch)) {
    if (launch.count > MAX_ARGUMENTS) fail("too many arguments");
    receive(arguments, launch.count * sizeof(Argument));
    thread_body = kernels[launch.kernel];
    char* other[MAX_ARGUMENTS];
    for (int at = 0; at < launch.count; ++at) {
      size_t skip = arguments[at].misalignment, nbytes = arguments[at].nbytes;
      memory[at] = (char*)malloc(skip + nbytes), other[at] = (char*)malloc(skip + nbytes);
      receive(memory[at] + skip, nbytes);
      memcpy(other[at] + skip, memory[at] + skip, nbytes);
    }
    run_grid(launch.blocks, launch.shared_bytes, false);
    std::swap(memory, other);
    run_grid(launch.blocks, launch.shared_bytes, true);
    for (int at = 0; at < launch.count; ++at) {
      size_t skip = arguments[at].misalignment, nbytes = arguments[at].nbytes;
      if (memcmp(memory[at] + skip, other[at] + skip, nbytes)) fail("a race: the result depends on the threads' order");
      fwrite(memory[at] + skip, 1, nbytes, stdout);
      free(memory[at]), free(other[at]);
    }
    fputc('.', stdout), fflush(stdout);
  }
  return 0;
}
