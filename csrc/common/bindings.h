// Makes a launcher callable from Python as `name(params, device, stream)`, with `params` as nested tuples.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>

#include "params.h"

namespace sublayers {

namespace py = pybind11;

// Calls `function` with each element of an array, or each listed field of a struct.
template <typename Compound, typename Function>
void for_each_member(Compound& compound, Function function) {
  if constexpr (std::is_array_v<Compound>) {
    for (auto& element : compound) function(element);
  } else {
    std::apply([&](auto&... fields) { (function(fields), ...); }, compound.fields());
  }
}

template <typename Value>
void parse_value(Value& value, py::handle object) {
  if constexpr (std::is_pointer_v<Value>) {
    value = reinterpret_cast<Value>(object.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<Value>) {
    value = Value(object.cast<int>());
  } else if constexpr (std::is_arithmetic_v<Value>) {
    value = object.cast<Value>();
  } else {
    const auto items = object.cast<py::tuple>();
    size_t num_used = 0;
    for_each_member(value, [&](auto& member) { parse_value(member, items[num_used++]); });
    if (num_used != items.size()) throw py::type_error("a tuple has more items than its struct has fields");
  }
}

// The layout that `parse_value` expects: a type name, a list for an array, or (name, layout) pairs for a
// struct.
template <typename Value>
py::object describe_layout(Value& value) {
  if constexpr (std::is_scalar_v<Value>) {
    if (std::is_pointer_v<Value>) return py::str("pointer");
    return py::str(std::is_same_v<Value, bool> ? "bool" : std::is_same_v<Value, float> ? "float" : "int");
  } else {
    py::list members;
    for_each_member(value, [&](auto& member) { members.append(describe_layout(member)); });
    if constexpr (std::is_class_v<Value>) {
      const py::list names = py::str(Value::kFieldNames).attr("split")(", ");
      for (size_t i = 0; i < members.size(); ++i) members[i] = py::make_tuple(names[i], members[i]);
    }
    return members;
  }
}

template <typename Params>
void bind_launcher(py::module_& module, const char* name, void (*launcher)(const Params&, LaunchContext)) {
  module.def(name, [launcher](py::handle object, int device, uintptr_t stream) {
    Params params{};
    parse_value(params, object);
    launcher(params, {device, stream});
  });
  Params example{};
  module.attr("layouts")[name] = describe_layout(example);
}

}  // namespace sublayers
