// Splits PTX text into tokens, and reads numbers and type names.

#include "Ptx/Lexer.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>

namespace moe::emulator {

static bool isDigit(char c) { return c >= '0' && c <= '9'; }
static bool isNameCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' ||
         c == '%';
}

std::optional<Type> Type::parse(std::string_view name) {
  static const auto types = [] {
    std::map<std::string, Type, std::less<>> all = {
        {"pred", predicate},
        {"f16", f16},
        {"bf16", bf16},
        {"f32", f32},
        {"f64", f64},
        {"f16x2", {Float, 32, true}},
        {"bf16x2", {BFloat, 32, true}}};
    for (uint8_t bits : {8, 16, 32, 64})
      for (Kind kind : {Bits, Unsigned, Signed})
        all[concat("bus"[kind], int(bits))] = {kind, bits};
    return all;
  }();
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

void Lexer::skipBlanks() {
  while (!rest.empty()) {
    size_t length = 1;
    if (rest.starts_with("//")) {
      length = std::min(rest.find('\n'), rest.size());
    } else if (rest.starts_with("/*")) {
      length = rest.find("*/", 2);
      if (length == rest.npos)
        fail(Status::InvalidPtx, "PTX line ", line, ": unterminated comment");
      length += 2;
    } else if (!std::isspace(static_cast<unsigned char>(rest[0]))) {
      return;
    }
    line += std::ranges::count(rest.substr(0, length), '\n');
    rest.remove_prefix(length);
  }
}

void Lexer::advance() {
  skipBlanks();
  size_t length = std::min<size_t>(1, rest.size());
  if (rest.starts_with('"')) {
    length = rest.find('"', 1);
    if (length++ == rest.npos)
      error("unterminated string");
  } else if (length && (rest[0] == '.' || isNameCharacter(rest[0]))) {
    while (length < rest.size()) {
      if (rest.substr(length, 2) == "::")
        length += 2;
      else if (isNameCharacter(rest[length]) ||
               (rest[length] == '.' && isDigit(rest[0])))
        ++length;
      else
        break;
    }
  }
  token = rest.substr(0, length);
  rest.remove_prefix(length);
}

bool Lexer::atNumber() const {
  return !token.empty() && (isDigit(token[0]) || token == "-");
}

unsigned Lexer::countCommasBefore(std::string_view last) const {
  unsigned count = 0;
  for (Lexer ahead = *this; ahead.peek() != last;)
    count += ahead.take() == ",";
  return count;
}

std::string_view Lexer::take() {
  takenLine = line;
  if (token.empty())
    error("unexpected end of the text");
  std::string_view taken = token;
  advance();
  return taken;
}

bool Lexer::accept(std::string_view expected) {
  if (token != expected)
    return false;
  take();
  return true;
}

void Lexer::expect(std::string_view expected) {
  if (std::string_view found = take(); found != expected)
    error("expected '", expected, "' but found '", found, "'");
}

std::string_view Lexer::takeName() {
  std::string_view name = take();
  if (!isNameCharacter(name[0]) || isDigit(name[0]))
    error("expected a name but found '", name, "'");
  return name;
}

uint64_t Lexer::parseDigits(std::string_view digits, int base) const {
  uint64_t value = 0;
  const char *last = digits.data() + digits.size();
  auto [end, status] = std::from_chars(&*digits.begin(), last, value, base);
  if (status != std::errc() || end != last)
    error("malformed number '", digits, "'");
  return value;
}

int64_t Lexer::takeInteger() {
  bool isNegative = accept("-");
  std::string_view text = take();
  if (text.ends_with('U'))
    text.remove_suffix(1);
  uint64_t value = text.starts_with("0x") || text.starts_with("0X")
                       ? parseDigits(text.substr(2), 16)
                   : text.starts_with("0b")
                       ? parseDigits(text.substr(2), 2)
                       : parseDigits(text, text.starts_with('0') ? 8 : 10);
  return isNegative ? -value : value;
}

uint32_t Lexer::takeCount(uint32_t limit) {
  int64_t value = takeInteger();
  if (value < 0 || value > limit)
    error("expected a number from 0 to ", limit, " but found ", value);
  return value;
}

uint64_t Lexer::takeLiteral(Type type) {
  bool isNegative = accept("-");
  double value = 0;
  if (token.starts_with("0f") || token.starts_with("0F")) {
    uint32_t bits = parseDigits(take().substr(2), 16);
    if (type.bits == 32 && !isNegative)
      return bits;
    value = std::bit_cast<float>(bits);
  } else if (token.starts_with("0d") || token.starts_with("0D")) {
    value = std::bit_cast<double>(parseDigits(take().substr(2), 16));
  } else if (token.find('.') != token.npos) {
    std::string_view text = take();
    if (std::from_chars(text.begin(), text.end(), value).ptr != text.end())
      error("malformed number '", text, "'");
  } else {
    int64_t integer = takeInteger();
    if (type == f32 || type == f64)
      error("expected a floating-point number but found ", integer);
    return isNegative ? -integer : integer;
  }
  value = isNegative ? -value : value;
  return type.bits == 64 ? std::bit_cast<uint64_t>(value)
                         : std::bit_cast<uint32_t>(float(value));
}

void Lexer::skipLine() {
  while (!token.empty() && line == takenLine)
    advance();
}

} // namespace moe::emulator
