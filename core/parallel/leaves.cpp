#include <lockstep/core/leaves.h>

namespace lockstep::detail {

void LeafVisitor::script_value(c10::IValue& value) const {
  if (value.isTensor()) {
    at::Tensor tensor = value.toTensor();
    (*this)(tensor);
    value = std::move(tensor);
  } else if (value.isDouble() || value.isInt() || value.isBool()) {
    number(value.toScalar().toDouble());
  } else if (value.isTuple()) {
    std::vector<c10::IValue> elements = value.toTupleRef().elements().vec();
    for (c10::IValue& element : elements) script_value(element);
    value = c10::ivalue::Tuple::createNamed(std::move(elements), value.toTupleRef().type());
  } else if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (c10::IValue element : value.toListRef()) {
      script_value(element);
      list.push_back(std::move(element));
    }
    value = list;
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) {
      c10::IValue element = entry.value();
      script_value(element);
      entry.setValue(std::move(element));
    }
    value = dict;
  } else if (value.isObject()) {
    throw std::invalid_argument(
        "DataParallel cannot see the tensors in an object of a TorchScript class. Use a tuple, a "
        "list or a dict.");
  }
}

}  // namespace lockstep::detail
