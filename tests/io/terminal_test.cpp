#include <gmock/gmock.h>

#include <lockstep/io/terminal.h>

namespace lockstep::io {
namespace {

using namespace std::string_literals;

TEST(Printable, LeavesTextOfAnyLanguageAlone) {
  const std::string text = "a\tb\nGrüße, 猫, שלום, 👩\u200d🔬 and C:\\x1b";
  EXPECT_EQ(printable(text), text);
}

TEST(Printable, SpellsOutWhatATerminalWouldObey) {
  EXPECT_EQ(printable("\x1b[2J\a\r\b\x7f\0"s), R"(\x1b[2J\x07\x0d\x08\x7f\x00)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\u009b)");
  EXPECT_EQ(printable("\xe2\x80\xae\xe2\x80\xac\xe2\x81\xa6\xe2\x81\xa9"),
            R"(\u202e\u202c\u2066\u2069)");
}

TEST(Printable, SpellsOutBytesThatAreNotUtf8) {
  EXPECT_EQ(printable("\x9b\xff"), R"(\x9b\xff)");
  EXPECT_EQ(printable("\xc0\x9b"), R"(\xc0\x9b)");                  // ESC in two bytes
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // a surrogate
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // beyond Unicode
  EXPECT_EQ(printable("\xe2\x1b[m\xe2\x80"), R"(\xe2\x1b[m\xe2\x80)");
}

}  // namespace
}  // namespace lockstep::io
