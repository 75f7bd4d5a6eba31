// The group, and what the ranks say about themselves when something goes wrong.
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <regex>

#include "binding.h"

namespace lockstep::python {
namespace {

// Files whose paths start with one of these are not the user's. It is set once, at import.
std::vector<std::string>& library_paths() {
  static auto* const paths = new std::vector<std::string>;
  return *paths;
}

bool is_users_file(std::string_view file) {
  return std::ranges::none_of(library_paths(), [&](auto& path) { return file.starts_with(path); });
}

// A stuck rank may hold the GIL for ever. So a signal has faulthandler write the stack to a pipe.
std::string read_users_line(pthread_t thread, int signal, int pipe) {
  const auto read_all = [pipe](int first_wait_ms) {
    std::string text;
    pollfd entry{.fd = pipe, .events = POLLIN, .revents = 0};
    std::array<char, 4096> buffer{};
    for (int wait_ms = first_wait_ms; poll(&entry, 1, wait_ms) > 0; wait_ms = 10) {
      const ssize_t count = read(pipe, buffer.data(), buffer.size());
      if (count <= 0) break;
      text.append(buffer.data(), count);
    }
    return text;
  };
  read_all(0);
  pthread_kill(thread, signal);
  const std::string stack = read_all(200);
  const std::regex frame(R"re(File "(.*)", line (\d+) in )re");
  for (std::sregex_iterator at(stack.begin(), stack.end(), frame), end; at != end; ++at) {
    if (is_users_file(at->str(1))) return at->str(1) + ":" + at->str(2);
  }
  return {};
}

void bind_group(py::module_& module) {
  py::enum_<Reduce>(module, "Reduce")
      .value("sum", Reduce::sum)
      .value("min", Reduce::min)
      .value("max", Reduce::max);

  using Group = ProcessGroup;
  py::class_<Group>(module, "Group")
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("device", &Group::device)
      .def("all_reduce",
           [](Group& self, const at::Tensor& tensor, Reduce op) {
             at_users_site([&](Site site) { self.all_reduce(tensor, op, site); });
           })
      .def("broadcast",
           [](Group& self, const at::Tensor& tensor, int from) {
             at_users_site([&](Site site) { self.broadcast(tensor, from, site); });
           })
      .def("all_gather",
           [](Group& self, const at::Tensor& tensor) {
             return at_users_site([&](Site site) { return self.all_gather(tensor, site); });
           })
      .def("all_gather_bytes",
           [](Group& self, const std::string& own) {
             const auto all = at_users_site([&](Site site) { return self.all_gather(own, site); });
             return std::vector<py::bytes>(all.begin(), all.end());
           })
      .def("gather_with_gradient",
           [](Group& self, const at::Tensor& own) {
             return at_users_site([&](Site site) { return gather_with_gradient(self, own, site); });
           })
      .def("sum_with_gradient",
           [](Group& self, const at::Tensor& own) {
             return at_users_site([&](Site site) { return sum_with_gradient(self, own, site); });
           })
      .def("barrier", [](Group& self) { at_users_site([&](Site site) { self.barrier(site); }); })
      .def("any",
           [](Group& self, bool flag) {
             return at_users_site([&](Site site) { return self.any(flag, site); });
           })
      .def("on_rank_zero",
           [](Group& self, py::function work) {
             const Shared shared(std::move(work));
             at_users_site([&](Site site) { self.on_rank_zero([&] { shared.call(); }, site); });
           })
      .def("slow_section",
           [](Group& self, const std::string& what) {
             return OpenScope{self.slow_section(what, users_site())};
           })
      .def("close", detail::close_group, WithoutGil());

  // The group is never destroyed: the library's exit handler closes it, and knows the exit status.
  module.def(
      "join",
      [](bool own_gpu_first) {
        const bool has_peers = detail::launched_ranks() > 1;
        return new Group(init_process_group({.print_table = has_peers,
                                             .configure_process = has_peers,
                                             .own_gpu_first = own_gpu_first}));
      },
      WithoutGil(), py::return_value_policy::reference);
}

/// It becomes true on all ranks in the same collective.
struct Agreement {
  std::shared_ptr<std::atomic<bool>> is_reached = std::make_shared<std::atomic<bool>>();
};

}  // namespace

Site users_site() {
  static auto* const files = new std::set<std::string, std::less<>>;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    // A path need not be UTF-8.
    const auto file = py::reinterpret_steal<py::bytes>(
        PyUnicode_EncodeFSDefault(py::object(frame.attr("f_code").attr("co_filename")).ptr()));
    if (is_users_file(std::string_view(file)))
      return {files->emplace(file).first->c_str(), frame.attr("f_lineno").cast<uint32_t>()};
  }
  return {};
}

void bind_process(py::module_& module) {
  py::class_<OpenScope>(module, "Scope", FreedWithoutGil())
      .def("end", [](OpenScope& self) { self.scope = nullptr; }, WithoutGil());
  bind_group(module);
  py::class_<Agreement>(module, "Agreement")
      .def(py::init([](const ProcessGroup& group, const std::string& key) {
        const Agreement agreement;
        detail::when_all_ranks_ask(group, key, [flag = agreement.is_reached] { *flag = true; });
        return agreement;
      }))
      .def("__bool__", [](const Agreement& self) { return self.is_reached->load(); });

  module.def("launched_ranks", detail::launched_ranks);
  module.def("set_library_paths",
             [](std::vector<std::string> paths) { library_paths() = std::move(paths); });
  module.def(
      "report", [](const std::string& text) { report(std::runtime_error(text)); }, WithoutGil());
  module.def("locate_this_thread", [](int signal, int pipe) {
    detail::set_locator(std::bind_front(read_users_line, pthread_self(), signal, pipe));
  });
  module.def("stop_locating", [] { detail::set_locator({}); }, WithoutGil());
}

}  // namespace lockstep::python
