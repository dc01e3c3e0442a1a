// Splits PTX text into tokens.

#ifndef MOE_EMULATE_PTX_LEXER_H
#define MOE_EMULATE_PTX_LEXER_H

#include "Error.h"
#include "Ptx/Program.h"

namespace moe::emulator {

/// A token is a name, a number, a string, a `.directive` or one other
/// character. It is empty at the end of the text.
class Lexer {
public:
  explicit Lexer(std::string_view text) : rest(text) { advance(); }

  std::string_view peek() const { return token; }
  bool atDirective() const { return token.starts_with('.'); }
  bool atNumber() const;
  unsigned countCommasBefore(std::string_view last) const;
  /// The line of the last token taken.
  uint32_t getLine() const { return takenLine; }

  std::string_view take();
  bool accept(std::string_view expected);
  void expect(std::string_view expected);
  std::string_view takeName();
  int64_t takeInteger();
  /// Takes an integer from 0 to `limit`.
  uint32_t takeCount(uint32_t limit);
  /// Takes a number and returns its bits as a value of `type`.
  uint64_t takeLiteral(Type type);
  /// Drops what remains of the line of the last token taken.
  void skipLine();

  template <typename... Parts>
  [[noreturn]] void error(Parts... parts) const {
    fail(Status::InvalidPtx, "PTX line ", takenLine, ": ", parts...);
  }

private:
  void skipBlanks();
  void advance();
  uint64_t parseDigits(std::string_view digits, int base) const;

  std::string_view rest, token;
  uint32_t line = 1, takenLine = 1;
};

} // namespace moe::emulator

#endif
