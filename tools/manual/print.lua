-- A pandoc filter that fits the manual's pages to paper.

local PAGE_CHARACTERS = 100

-- Markdown's tables have no widths. Each column gets room for its longest word, and the rest of the
-- line goes to the columns that hold the most text.
function Table(element)
  local longest_word, longest_cell = {}, {}
  local function measure(rows)
    for _, row in ipairs(rows) do
      for column, cell in ipairs(row.cells) do
        local text = pandoc.utils.stringify(cell.contents)
        longest_cell[column] = math.max(longest_cell[column] or 0, utf8.len(text))
        longest_word[column] = longest_word[column] or 0
        for word in text:gmatch("%S+") do
          longest_word[column] = math.max(longest_word[column], math.min(utf8.len(word), 30) + 3)
        end
      end
    end
  end
  measure(element.head.rows)
  for _, body in ipairs(element.bodies) do measure(body.body) end

  local needed, wished, wish = 0, 0, {}
  for column, word in ipairs(longest_word) do
    wish[column] = math.max(longest_cell[column] + 3 - word, 0) ^ 0.7
    needed, wished = needed + word, wished + wish[column]
  end
  local spare = math.max(PAGE_CHARACTERS - needed, 0)
  for column, word in ipairs(longest_word) do
    local extra = wished > 0 and spare * wish[column] / wished or 0
    local alignment = element.colspecs[column][1]
    if alignment == pandoc.AlignDefault then alignment = pandoc.AlignLeft end
    element.colspecs[column] = { alignment, (word + extra) / (needed + spare) }
  end
  return element
end

-- mdBook's options follow the language, as in `rust,ignore`.
function CodeBlock(element)
  if element.classes[1] then element.classes[1] = element.classes[1]:match("^[^,]*") end
  return element
end

-- pandoc has prefixed each heading's identifier with its page's name. A link to a whole page goes to
-- its first heading, and one to the generated references, which exist only as HTML, becomes text.
function Pandoc(document)
  local first = {}
  document:walk({
    Header = function(header)
      local page = "#" .. (header.identifier:match("^(.-)__") or "")
      first[page] = first[page] or "#" .. header.identifier
    end,
  })
  return document:walk({
    Link = function(link)
      if link.target:match("^api/") then return link.content end
      link.target = first[link.target] or link.target
      return link
    end,
  })
end
