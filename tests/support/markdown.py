from markdown_it import MarkdownIt


def skeleton(text):
    """All that a reader of Markdown finds besides prose and emphasis: its blocks, code and link targets."""
    found = []
    for block in MarkdownIt("commonmark").enable("table").parse(text):
        found.append((block.type, block.tag, block.info, block.content if block.tag == "code" else ""))
        # A translation may put a sentence's links in another order.
        found += sorted(
            (token.type, token.attrGet("href") or token.attrGet("src") or token.content)
            for token in block.children or ()
            if token.type in ("code_inline", "link_open", "image", "html_inline")
        )
    return found
