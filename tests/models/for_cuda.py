"""Written for a GPU if there is one. Its last line is what it has computed, as JSON."""

import json
import sys

import lightning
import torch
import transformers

DEVICE, FOLDER = "cuda" if torch.cuda.is_available() else "cpu", sys.argv[1]
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.1}
torch.manual_seed(0)
DATA = [{"input_ids": x, "labels": x} for x in torch.randint(50, (16, 8))]

model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES))
arguments = transformers.TrainingArguments(FOLDER, max_steps=4, learning_rate=0.01, report_to=[])
trainer = transformers.Trainer(model, arguments, train_dataset=DATA)
numbers = [trainer.train().training_loss]
trainer.save_model()

# Told that this is CUDA, transformers would download kernels for it here.
model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, device_map=DEVICE)
prompt = torch.tensor([[1, 5, 7]], device=DEVICE)
numbers += model.generate(prompt, do_sample=True, max_new_tokens=8)[0].tolist()
devices = [trainer.model.device.type, model.device.type]


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        numbers.append((loss := self.model(**batch).loss).item())
        devices.append(loss.device.type)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


fitter = lightning.Trainer(accelerator=DEVICE, max_epochs=1, barebones=True)
fitter.fit(Tuned(), torch.utils.data.DataLoader(DATA, 8))
print(json.dumps([numbers, sorted(set(devices))]))
