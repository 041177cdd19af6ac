//! Applies a [`Shape`] to JSON that arrives in pieces. serde would need a whole answer in memory, or a thread to block.
//!
//! It does not validate: the JSON comes from the API server, and serde reads what is left of it.

use aws_lc_rs::digest::{Context, SHA256};

use super::{ANY, Shape, TextRule};

/// This limit is longer than the key of any label or annotation.
const MAX_NAME: usize = 320;

pub struct Scanner<'a> {
    root: &'a Shape,
    /// The maps and lists that are open and kept, the innermost last.
    open: Vec<OpenCollection<'a>>,
    /// How many dropped maps and lists are open inside the kept ones.
    dropped: usize,
    next: NextToken<'a>,
    /// Where the current string goes. This is `None` outside a string's quotes.
    string: Option<Sink>,
    is_escaped: bool,
    output: Vec<u8>,
}

struct OpenCollection<'a> {
    shape: &'a Shape,
    is_map: bool,
    is_empty: bool,
    /// How many more items the shape's count allows.
    room: usize,
}

#[derive(Clone, Copy)]
enum NextToken<'a> {
    Name,
    Kept(&'a Shape),
    Dropped,
}

/// Where the contents of a string go.
enum Sink {
    Name(Vec<u8>),
    Output(Limit),
    Digest(Box<Context>),
    Nowhere,
}

/// Cuts a string short, but never in the middle of a character.
struct Limit {
    room: usize,
    escape: Escape,
}

/// How far the scanner is into an escape sequence, such as `\n` or `\u003c`.
#[derive(Clone, Copy, PartialEq)]
enum Escape {
    Outside,
    Begun,
    Digits(u8),
}

impl<'a> Scanner<'a> {
    pub fn new(root: &'a Shape) -> Self {
        let (open, output) = (Vec::new(), Vec::new());
        Self { root, open, dropped: 0, next: NextToken::Kept(root), string: None, is_escaped: false, output }
    }

    /// Returns what is kept of this piece.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        while let [first, rest @ ..] = bytes {
            bytes = if self.string.is_some() {
                self.read_string(bytes)
            } else {
                self.read_structure(*first);
                rest
            };
        }
        std::mem::take(&mut self.output)
    }

    fn read_structure(&mut self, byte: u8) {
        match (byte, self.next) {
            (b'"', NextToken::Dropped) => self.string = Some(Sink::Nowhere),
            (b'"', NextToken::Name) => self.string = Some(Sink::Name(Vec::with_capacity(32))),
            (b'"', NextToken::Kept(shape)) => {
                self.output.push(byte);
                self.string = Some(match shape.text {
                    TextRule::Cut(room) => Sink::Output(Limit { room, escape: Escape::Outside }),
                    TextRule::Digest => Sink::Digest(Context::new(&SHA256).into()),
                });
            }
            (b'{' | b'[', NextToken::Kept(shape)) => {
                self.output.push(byte);
                self.open.push(OpenCollection {
                    shape,
                    is_map: byte == b'{',
                    is_empty: true,
                    room: shape.count,
                });
                self.begin_item();
            }
            (b'{' | b'[', _) => self.dropped += 1,
            (b'}' | b']', _) if self.dropped > 0 => self.dropped -= 1,
            (b'}' | b']', _) => {
                self.output.push(byte);
                self.open.pop();
                self.next = NextToken::Kept(self.root);
            }
            (b',', _) if self.dropped == 0 => self.begin_item(),
            // This byte is a kept member's colon, part of a number or a keyword, or the line break between events.
            (_, NextToken::Kept(_)) => self.output.push(byte),
            _ => {}
        }
    }

    fn begin_item(&mut self) {
        let Some(container) = self.open.last_mut() else { return };
        self.next = if container.is_map {
            NextToken::Name
        } else if container.take_room() {
            container.separate(&mut self.output);
            NextToken::Kept(container.shape)
        } else {
            NextToken::Dropped
        };
    }

    fn begin_member(&mut self, name: &[u8]) {
        let Some(map) = self.open.last_mut() else { return };
        let shape = map.shape;
        let other = || shape.find(ANY.as_bytes()).filter(|_| name.len() <= MAX_NAME && map.take_room());
        self.next = shape.find(name).or_else(other).map_or(NextToken::Dropped, |member| {
            map.separate(&mut self.output);
            self.output.extend(b"\"".iter().chain(name).chain(b"\""));
            NextToken::Kept(member)
        });
    }

    /// Returns what follows the string.
    fn read_string<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let mut end = 0;
        while end < bytes.len() && (self.is_escaped || bytes[end] != b'"') {
            self.is_escaped = !self.is_escaped && bytes[end] == b'\\';
            end += 1;
        }
        let (contents, rest) = bytes.split_at(end);
        match &mut self.string {
            Some(Sink::Name(name)) if name.len() <= MAX_NAME => name.extend(contents),
            Some(Sink::Output(limit)) => {
                let length = contents.iter().take_while(|byte| limit.admits(**byte)).count();
                self.output.extend(&contents[..length]);
                if length < contents.len() {
                    self.output.push(b'"');
                    self.string = Some(Sink::Nowhere);
                }
            }
            Some(Sink::Digest(digest)) => digest.update(contents),
            _ => {}
        }
        let [_quote, rest @ ..] = rest else { return rest };
        match self.string.take() {
            Some(Sink::Name(name)) => self.begin_member(&name),
            Some(Sink::Output(_)) => self.output.push(b'"'),
            Some(Sink::Digest(digest)) => {
                self.output.extend(hex::encode(digest.finish()).bytes().chain([b'"']));
            }
            _ => {}
        }
        rest
    }
}

impl OpenCollection<'_> {
    fn take_room(&mut self) -> bool {
        self.room.checked_sub(1).map(|room| self.room = room).is_some()
    }

    fn separate(&mut self, output: &mut Vec<u8>) {
        output.extend((!std::mem::take(&mut self.is_empty)).then_some(b','));
    }
}

impl Limit {
    fn admits(&mut self, byte: u8) -> bool {
        let begins_character = self.escape == Escape::Outside && byte & 0b1100_0000 != 0b1000_0000;
        if begins_character && self.room == 0 {
            return false;
        }
        self.room = self.room.saturating_sub(1);
        self.escape = match (self.escape, byte) {
            (Escape::Outside, b'\\') => Escape::Begun,
            (Escape::Begun, b'u') => Escape::Digits(4),
            (Escape::Digits(left @ 2..), _) => Escape::Digits(left - 1),
            _ => Escape::Outside,
        };
        true
    }
}
