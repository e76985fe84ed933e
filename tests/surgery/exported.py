"""The notes that PyTorch's dynamo exporter leaves in a file."""


def argument(name, parameters):
    return f"{'p' if name in parameters else 'b'}_{name.replace('.', '_')}"


def from_dynamo(proto, parameters, buffers=(), *, folded=None, calls=None):
    """`folded` has the sources of tensors, and `calls` the arguments of the call behind a node's output."""
    proto.producer_name = "pytorch"
    lines = [f"{argument(x, parameters)}: PARAMETER target='{x}'" for x in parameters]
    lines += [f"{argument(x, parameters)}: BUFFER target='{x}' persistent=True" for x in buffers]
    key = "pkg.torch.export.ExportedProgram.graph_signature"
    proto.graph.metadata_props.add(key=key, value="\n".join(["", "# inputs", *lines, "x: USER_INPUT"]))
    for name, sources in (folded or {}).items():
        notes = proto.graph.value_info.add(name=name).metadata_props
        notes.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(sources))
    for node in proto.graph.node:
        if given := (calls or {}).get(node.output[0]):
            names = (argument(x, parameters) if x in (*parameters, *buffers) else x for x in given)
            args = ", ".join(f"%{x}" for x in names)
            call = f"%{node.output[0]} = call_function[target=op](args = ({args}), kwargs = {{}})"
            node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    return proto
