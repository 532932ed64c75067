# What a stack holds unless a pin, a requirements file or an interpreter says otherwise.
# Quote versions: YAML reads 5.10 as 5.1.
torch: "2.13.0"
deepspeed: "0.20.3"
transformers: "5.27.1"
accelerate: "1.16.0"
