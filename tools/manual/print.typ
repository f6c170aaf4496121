// A pandoc template for the PDF. It uses only the fonts that are built into Typst.
#let horizontalrule = line(length: 100%, stroke: 0.5pt + gray)

#set document(title: "The Weft manual")
#set page(paper: "a4", margin: (x: 2cm, y: 2.2cm), numbering: "1")
#set text(size: 10.5pt, lang: "en")
#set smartquote(enabled: false)
#set heading(numbering: (..parts) => if parts.pos().len() < 3 { numbering("1.1", ..parts) })
#show heading: set block(above: 1.5em, below: 0.9em)
#show heading.where(level: 1): it => pagebreak(weak: true) + text(size: 20pt, it)
#show link: set text(fill: rgb("1a4f8b"))
#show raw.where(block: true): set text(size: 7.4pt)
#show raw.where(block: true): block.with(fill: luma(246), inset: 6pt, width: 100%)
#show figure: set block(breakable: true)
#set table(inset: 4.5pt, stroke: (_, y) => (bottom: if y == 0 { 0.8pt } else { 0.3pt + gray }))
#show table: set text(size: 9pt)
#show table.cell.where(y: 0): strong

#page(numbering: none, align(center + horizon)[
  #text(size: 32pt)[The Weft manual] \ \
  #text(size: 14pt)[Version $version$]
])
#text(size: 20pt, weight: "bold")[Contents]
#columns(2, outline(title: none, depth: 2))

$body$
