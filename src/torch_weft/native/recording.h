// Adds a node to Python's tape, for a call that Python has recorded before.
#pragma once

#include <unordered_map>

#include "signature.h"

namespace weft {

// A `Layout` of Python's, which its `Call` keeps alive. Null for a result that is None.
struct Layout {
  py::handle object;
  c10::DimVector sizes, strides;
  caffe2::TypeMeta dtype;
  size_t nbytes = 0;

  explicit Layout(py::handle layout) {
    if (layout.is_none()) return;
    object = layout;
    for (py::handle size : layout.attr("shape")) sizes.push_back(size.cast<int64_t>());
    for (py::handle stride : layout.attr("strides")) strides.push_back(stride.cast<int64_t>());
    dtype = c10::scalarTypeToTypeMeta(layout.attr("dtype").cast<at::ScalarType>());
    nbytes = layout.attr("nbytes").cast<size_t>();
  }

  bool describes(const at::Tensor& tensor) const {
    return tensor.sizes() == sizes && tensor.strides() == strides && tensor.dtype() == dtype;
  }

  at::Tensor tensor_over(py::handle cell, size_t storage_bytes) const {
    return tensor_with(new Value{{}, cell.inc_ref().ptr()}, storage_bytes, dtype, sizes, strides);
  }
};

struct KnownCall {
  std::vector<int64_t> key;
  py::object call;
  std::vector<Layout> inputs, results;
  std::vector<size_t> written;
  bool takes_defaults;     // whether scalars that equal their defaults are among the node's
  double lowest, highest;  // a scalar outside these may not fit a dtype
};

// By the hash of the key. Needs the GIL.
inline auto& known_calls = *new std::unordered_map<uint64_t, std::shared_ptr<const KnownCall>>;
constexpr size_t kMaxKnownCalls = 16384;

inline void forget_calls() { std::exchange(known_calls, {}); }

inline py::tuple scalars_of(const Signature& signature, bool takes_defaults) {
  c10::SmallVector<py::object, 4> numbers;
  for (const auto& [value, is_default] : signature.scalars) {
    if (is_default && !takes_defaults) continue;
    numbers.push_back(checked(value.isFloatingPoint() ? PyFloat_FromDouble(value.toDouble())
                                                      : PyLong_FromLongLong(value.toLong())));
  }
  py::tuple scalars(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SET_ITEM(scalars.ptr(), i, numbers[i].release().ptr());
  }
  return scalars;
}

// Remembers `call` for this signature, if Python took from the arguments what the front would.
inline void learn(const Signature& signature, py::handle call, const py::tuple& scalars,
                  double lowest, double highest) {
  bool takes_defaults = scalars.size() == signature.scalars.size();
  if (!scalars_of(signature, takes_defaults).equal(scalars)) return;
  KnownCall known{{signature.key.begin(), signature.key.end()},
                  py::reinterpret_borrow<py::object>(call),
                  {},
                  {},
                  call.attr("written").cast<std::vector<size_t>>(),
                  takes_defaults,
                  lowest,
                  highest};
  for (py::handle layout : call.attr("inputs")) known.inputs.emplace_back(layout);
  for (py::handle layout : call.attr("outputs")) known.results.emplace_back(layout);
  known.results.erase(known.results.end() - known.written.size(), known.results.end());
  if (!std::ranges::equal(known.inputs, signature.tensors, &Layout::describes)) return;
  if (known_calls.size() >= kMaxKnownCalls) forget_calls();
  auto entry = std::make_shared<const KnownCall>(std::move(known));
  known_calls[Signature::hash_of(signature.key)].swap(entry);
}

template <typename... Arguments>
py::object call_method(py::handle name, const Arguments&... arguments) {
  PyObject* all[] = {arguments.ptr()...};
  return checked(PyObject_VectorcallMethod(name.ptr(), all, sizeof...(arguments), nullptr));
}

// The session's lock, if it is free. Waiting for it is left to Python.
class SessionLock {
 public:
  SessionLock()
      : is_held(checked(PyObject_CallOneArg(python->acquire.ptr(), Py_False)).ptr() == Py_True) {}
  SessionLock(const SessionLock&) = delete;
  ~SessionLock() {
    if (is_held) Py_XDECREF(PyObject_CallNoArgs(python->release.ptr()));
  }
  const bool is_held;
};

inline bool needs_python(const KnownCall& known, const Signature& signature) {
  for (const Number& number : signature.scalars) {
    double value = number.value.toDouble();
    if (!(known.lowest <= value && value <= known.highest)) return true;
  }
  for (size_t index : known.written) {  // an overlap may have to be refused
    const at::Tensor& destination = signature.tensors[index];
    for (const at::Tensor& other : signature.tensors) {
      if (!other.is_same(destination) && other.is_alias_of(destination)) return true;
    }
  }
  return false;
}

inline py::object slot_of(py::handle tape, const at::Tensor& tensor, py::handle layout) {
  const Names& names = python->names;
  py::handle cell = cell_in(*value_of(tensor));
  if (tensor.storage_offset() == 0 && names.layout.of(cell).is(layout)) {
    py::handle slot = names.slot.of(cell);
    if (!slot.is_none()) return py::reinterpret_borrow<py::object>(slot);
  }
  return call_method(names.read, tape, cell, layout, py::int_(tensor.storage_offset()));
}

inline void append(py::handle list, py::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) < 0) throw py::error_already_set();
}

inline at::Tensor pending_tensor(py::handle tape, const Layout& layout, Py_ssize_t slot) {
  const Names& names = python->names;
  auto* type = reinterpret_cast<PyTypeObject*>(python->cell_type.ptr());
  py::object cell = checked(type->tp_alloc(type, 0));
  names.layout.set(cell, layout.object);
  names.slot.set(cell, py::int_(slot));
  names.buffer.set(cell, py::none());
  append(get(tape, names.cells), checked(PyWeakref_NewRef(cell.ptr(), nullptr)));
  return layout.tensor_over(cell, layout.nbytes);
}

// Adds the node, and gives its first slot.
inline Py_ssize_t add_node(py::handle tape, const Operator& op, const KnownCall& known,
                           const Signature& signature) {
  const Names& names = python->names;
  py::tuple operands(known.inputs.size());
  for (size_t i = 0; i < known.inputs.size(); ++i) {
    py::handle layout = known.inputs[i].object;
    py::object slot = op.overwrites && i == 0 ? call_method(names.blank, tape, layout)
                                              : slot_of(tape, signature.tensors[i], layout);
    PyTuple_SET_ITEM(operands.ptr(), i, slot.release().ptr());
  }
  py::tuple scalars = scalars_of(signature, known.takes_defaults);
  py::object node = checked(PyTuple_Pack(3, known.call.ptr(), operands.ptr(), scalars.ptr()));
  for (PyObject* part : {operands.ptr(), scalars.ptr(), node.ptr()}) {
    PyObject_GC_UnTrack(part);  // they are in no cycle, so the collector need not walk them
  }
  py::object nodes = get(tape, names.nodes);
  Py_ssize_t slot = PyList_GET_SIZE(nodes.ptr());
  append(nodes, node);
  for (size_t i = 1; i < known.results.size() + known.written.size(); ++i) {
    append(nodes, python->next_output);
  }
  return slot;
}

// False, with nothing changed, if the call is for Python. `may_record` is asked under the lock.
template <typename Condition>
bool record(const Operator& op, const Signature& signature, torch::jit::Stack& stack,
            Condition may_record) {
  Gil gil;
  gil.take();
  auto found = known_calls.find(Signature::hash_of(signature.key));
  if (found == known_calls.end()) return false;
  std::shared_ptr<const KnownCall> known = found->second;
  if (!std::ranges::equal(known->key, signature.key) || needs_python(*known, signature)) {
    return false;
  }
  SessionLock lock;
  if (!lock.is_held || !may_record()) return false;
  const Names& names = python->names;
  py::object issuer = get(python->this_thread, names.issuer);
  long allowance = PyLong_AsLong(names.allowance.of(issuer).ptr());
  if (allowance <= 0) return false;
  names.allowance.set(issuer, py::int_(allowance - 1));

  py::object tape = get(python->session, names.tape);
  Py_ssize_t slot = add_node(tape, op, *known, signature);
  torch::jit::drop(stack, op.schema().arguments().size());
  for (const Layout& layout : known->results) {
    stack.emplace_back(layout.object ? pending_tensor(tape, layout, slot) : at::Tensor());
    ++slot;
  }
  for (size_t index : known->written) {
    const at::Tensor& tensor = signature.tensors[index];
    call_method(names.write, tape, cell_in(*value_of(tensor)), known->inputs[index].object,
                py::int_(tensor.storage_offset()), py::int_(slot++));
  }
  if (known->results.size() < op.schema().returns().size())
    stack.emplace_back(signature.tensors[0]);
  return true;
}

}  // namespace weft
