// A worker: it takes a run's output, and gives back the screen and its scrollback as styled pieces of text.

self.window = self; // the library asks it for requestIdleCallback
const library = import("./xterm-headless.js");
const PIPE_SIZE = [40, 200];
const LARGEST_SIZE = [200, 500];
const MOST_STYLED_PIECES = 5000;
const MOST_REPEATS = 1000;
const MOST_JOINED_ROWS = 10; // a browser stalls on laying out one endless word of a cursive script
const NAMED_COLOURS = "#2e3436 #ef5350 #6fd68c #e0b64f #6ea8fe #c792ea #4dd0e1 #d3d7cf #80868b #ff8d85 #8ae234 #fce94f #99c1f1 #e0a3e0 #34e2e2 #ffffff".split(" ");
let terminal = null;

function open(Terminal, hasScreen) {
  // In a pipe a newline starts a line, and there is no screen whose clearing should lose anything.
  const made = new Terminal({ allowProposedApi: true, convertEol: !hasScreen, scrollOnEraseInDisplay: !hasScreen, logLevel: "off" });
  const repeating = [..."bSTLMIZ"].map((final) => ({ final }));
  for (const sequence of repeating) made.parser.registerCsiHandler(sequence, ([count]) => count > MOST_REPEATS);
  return made;
}

function colour(isDefault, isRgb, value) {
  if (isDefault) return "";
  if (isRgb) return `#${value.toString(16).padStart(6, "0")}`;
  if (value < 16) return NAMED_COLOURS[value];
  const level = (digit) => (digit ? 55 + 40 * digit : 0);
  const cube = [36, 6, 1].map((step) => level(Math.floor((value - 16) / step) % 6));
  return `rgb(${value < 232 ? cube : Array(3).fill(8 + 10 * (value - 232))})`;
}

function styleOf(cell) {
  const front = colour(cell.isFgDefault(), cell.isFgRGB(), cell.getFgColor());
  const back = colour(cell.isBgDefault(), cell.isBgRGB(), cell.getBgColor());
  const [color, backgroundColor] = cell.isInverse() ? [back || "#111", front || "#e6e6e6"] : [front, back];
  return {
    color,
    backgroundColor,
    fontWeight: cell.isBold() ? "bold" : "",
    fontStyle: cell.isItalic() ? "italic" : "",
    opacity: cell.isDim() ? "0.7" : "",
    textDecoration: cell.isUnderline() ? "underline" : "",
  };
}

function styledPieces(line, isContinued) {
  const pieces = [];
  let cell;
  let end = line.length;
  while (!isContinued && end > 0 && !(cell = line.getCell(end - 1, cell)).getChars() && cell.isAttributeDefault()) end--;
  for (let column = 0; column < end; column++) {
    if (!(cell = line.getCell(column, cell)).getWidth()) continue;
    const style = cell.isAttributeDefault() ? null : styleOf(cell);
    const key = style && Object.values(style).join();
    if (!pieces.length || pieces.at(-1).key !== key) pieces.push({ key, style, text: "" });
    pieces.at(-1).text += cell.getChars() || " ";
  }
  return pieces;
}

// From the bottom up, so that it is the oldest lines that go without colour.
function picture(hasScreen) {
  const buffer = terminal.buffer.active;
  const lines = [];
  let count = 0;
  let joinedRows = 0;
  for (let row = buffer.length - 1; row >= 0; row--) {
    const line = buffer.getLine(row);
    const isWrapped = !hasScreen && Boolean(buffer.getLine(row + 1)?.isWrapped) && row + 1 < buffer.length;
    joinedRows = isWrapped ? (joinedRows + 1) % MOST_JOINED_ROWS : 0;
    const isContinued = joinedRows > 0;
    const pieces = count < MOST_STYLED_PIECES ? styledPieces(line, isContinued) : [{ text: line.translateToString(!isContinued) }];
    count += pieces.length;
    if (lines.length || pieces.length) lines.push(isContinued ? pieces : [...pieces, { text: "\n" }]);
  }
  const joined = [];
  for (const piece of lines.reverse().flat()) {
    if (joined.length && !piece.style && !joined.at(-1).style) joined.at(-1).text += piece.text;
    else joined.push(piece);
  }
  return joined;
}

onmessage = async ({ data: { data, size } }) => {
  const { Terminal } = await library;
  const [rows, columns] = (size ?? PIPE_SIZE).map((side, index) => Math.min(Math.max(side, 2), LARGEST_SIZE[index]));
  terminal ??= open(Terminal, Boolean(size));
  terminal.resize(columns, rows);
  terminal.write(Uint8Array.from(atob(data), (character) => character.charCodeAt(0)), () => postMessage(picture(Boolean(size))));
};
