//! Laying out text. Names come from plugins and peers, so each format has its own escaping.

/// `text` on one line, with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}' => {
                shown.extend(character.escape_unicode());
            }
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// `text` for an element or a quoted attribute of HTML or XML.
pub fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(printable(text), |text, (mark, entity)| text.replace(*mark, entity))
}

/// `text` for a CSV field, which a spreadsheet must not take for a formula.
pub fn cell(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// `word` as a shell needs it typed.
pub fn quoted(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-+=:,@".contains(c);
    match !word.is_empty() && word.chars().all(plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// A size in the largest binary unit that divides it.
pub fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fits = |(shift, _): &(u32, &str)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    let (shift, unit) = units.into_iter().find(fits).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// At least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { 2.0 - value.log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

/// Lines up `rows` in columns. The first `left` columns are flush left, and the rest flush right.
pub fn table(rows: &[Vec<String>], left: usize) -> String {
    let clean = |row: &Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    let rows: Vec<Vec<String>> = rows.iter().map(clean).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let pad = |(column, (cell, width)): (usize, (&String, &usize))| match column < left {
            true => format!("{cell:<width$}"),
            false => format!("{cell:>width$}"),
        };
        let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(pad).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
